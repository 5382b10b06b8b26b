"""The user's own git settings: who they are, without anything that holds a secret or runs a program.

They are read here rather than by asking git, which would cost as much as starting the sandbox.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import lru_cache

from kidglove.host import gitconfig
from kidglove.host.links import read_regular
from kidglove.policy.patterns import glob_matches
from kidglove.policy.places import real_home, xdg_folder

_CARRIED = (
    "user.name",
    "user.email",
    "init.defaultbranch",
    "core.autocrlf",
    "core.eol",
    "pull.rebase",
    "pull.ff",
)
_DEEPEST_INCLUDE = 10


def settings(git_folder: str | None) -> dict[str, str]:
    """The global settings that apply to a repository. The last value of a key wins, as in git."""
    chosen = os.environ.get("GIT_CONFIG_GLOBAL")
    files = [chosen] if chosen else [_xdg("config"), f"{real_home()}/.gitconfig"]
    return {key: value for file in files for key, value in _entries(file, git_folder, 0)}


def sandbox_files(user: dict[str, str], folder: str) -> tuple[tuple[str, bytes], ...]:
    """The files to put in `folder`. As the system's config, `gitconfig` yields to each repository's own."""
    entries = [(key, user[key]) for key in _CARRIED if key in user]
    files = []
    if ignored := read_regular(expand(user.get("core.excludesfile", _xdg("ignore")), real_home())):
        entries.append(("core.excludesfile", f"{folder}/gitignore"))
        files.append(("gitignore", ignored))
    if entries:
        files.append(("gitconfig", gitconfig.render([("include.path", "/etc/gitconfig"), *entries])))
    return tuple(files)


def expand(path: str, folder: str) -> str:
    return os.path.join(folder, real_home() + path[1:] if path.startswith("~/") else path)


def is_include(key: str) -> bool:
    return key == "include.path" or (key.startswith("includeif.") and key.endswith(".path"))


def _xdg(name: str) -> str:
    return f"{xdg_folder('XDG_CONFIG_HOME', '.config')}/git/{name}"


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> tuple[tuple[str, str], ...]:
    return tuple(gitconfig.parse(content))


def _entries(file: str, git_folder: str | None, depth: int) -> Iterator[tuple[str, str]]:
    try:
        entries = _parsed(read_regular(file) or b"")
    except ValueError:
        return  # git itself will say what is wrong with it
    here = os.path.dirname(file)
    for key, value in entries:
        if not is_include(key):
            yield key, value
        elif depth < _DEEPEST_INCLUDE and _holds(gitconfig.split_key(key)[1], here, git_folder):
            yield from _entries(expand(value, here), git_folder, depth + 1)


def _holds(condition: str | None, here: str, git_folder: str | None) -> bool:
    if condition is None:
        return True
    kind, _, pattern = condition.partition(":")
    if kind not in ("gitdir", "gitdir/i") or git_folder is None:
        return False
    suffix = "**" if pattern.endswith("/") else ""
    pattern = os.path.realpath(expand(pattern, here)) if pattern.startswith(("/", "~/", "./")) else f"**/{pattern}"
    return glob_matches(f"{pattern}/{suffix}", git_folder, kind == "gitdir/i")
