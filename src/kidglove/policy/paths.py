"""Paths as written in a policy. Symlinks are left for the back end, which resolves each only once."""

from __future__ import annotations

import os

from kidglove.policy.places import real_home

_CREDENTIAL_FOLDERS = (".ssh", ".aws", ".gnupg", ".kube", ".docker", ".netrc", ".config/gcloud", ".config/gh")


def split_root(text: str) -> tuple[str | None, str]:
    """Return the folder that the text starts from (None if it is relative), and the rest."""
    first, _, rest = text.partition("/")
    if not text:
        raise ValueError("a path cannot be empty")
    if not first:
        return "/", rest
    if first == "~":
        return real_home(), rest
    # Taken literally these would name nothing, and a rule that hides nothing fails silently.
    if first.startswith("~"):
        home = os.path.expanduser(first)
        if not os.path.isabs(home):
            raise ValueError("there is no such user: write ~/ for your home folder, or ./~ for a plain ~")
        return normalise(home), rest
    if first.startswith("$"):
        raise ValueError("variables are not expanded: write ~/ for your home folder, or ./$ for a plain $")
    return None, text


def absolute(text: str, folder: str | None) -> str:
    """Anchor a relative path at the folder, or else at the current one."""
    root, rest = split_root(text)
    return normalise(f"{root or folder or current_folder()}/{rest}")


def normalise(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))  # normpath alone keeps a leading "//"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise ValueError("the current folder no longer exists: change to another") from None


def nearest_existing(path: str) -> str:
    """Only what exists can be granted."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def holds_credentials(path: str, home: str) -> bool:
    return any(is_within(path, f"{home}/{name}") for name in _CREDENTIAL_FOLDERS)
