"""Cloning a repository must not loosen the sandbox: a found file that grants anything needs the user's word.

That word is kept outside the workspace, one record a file, and holds for one content in one place.
"""

from __future__ import annotations

import os

from kidglove.errors import PolicyError
from kidglove.policy.files import ProjectFile, find_project_file, location_of, read_project_file, user_layer
from kidglove.policy.layers import Layer
from kidglove.policy.places import state_folder, write_atomically
from kidglove.policy.widening import widenings
from kidglove.text import printable, shell_word

__all__ = ["find_project_file", "require_trust", "revoke", "trust"]

_RECORD_VERSION = 1
_MOST_LINES_SHOWN = 20


def trust(path: str | os.PathLike[str]) -> list[str]:
    """Trust the file as it is now, and return what it widens."""
    import json

    project = read_project_file(os.fspath(path))
    granted = widenings(user_layer(), project.layer)
    try:
        write_atomically(_record_path(project.location), json.dumps(_record(project)).encode() + b"\n")
    except OSError as problem:
        raise PolicyError(f"cannot record trust in {printable(project.location)}: {problem}") from None
    return granted


def revoke(path: str | os.PathLike[str]) -> bool:
    """Forget the file, which need not exist any more. Return whether there was anything to forget."""
    location = location_of(os.fspath(path))
    try:
        os.unlink(_record_path(location))
    except FileNotFoundError:
        return False
    except OSError as problem:
        raise PolicyError(f"cannot revoke trust in {printable(location)}: {problem}") from None
    return True


def require_trust(project: ProjectFile, base: Layer) -> None:
    granted = widenings(base, project.layer)
    if not granted:
        return
    stored = _stored_record(project.location)
    if stored == _record(project):
        return
    if len(granted) > _MOST_LINES_SHOWN:
        granted[_MOST_LINES_SHOWN:] = [f"and {len(granted) - _MOST_LINES_SHOWN} more"]
    status = "is not trusted" if stored is None else "has changed since it was trusted"
    raise PolicyError(
        f"{printable(project.location)} {status}, and it widens the sandbox:\n"
        + "".join(f"  {line}\n" for line in granted)
        + f"If you agree to this, run `kidglove trust` in {shell_word(os.path.dirname(project.location))}"
    )


def _record(project: ProjectFile) -> dict[str, object]:
    return {"version": _RECORD_VERSION, "path": project.location, "sha256": _sha256(project.content)}


def _stored_record(location: str) -> object:
    import json

    try:
        with open(_record_path(location), "rb") as file:
            return json.load(file)
    except (OSError, ValueError):
        return None


def _record_path(location: str) -> str:
    return os.path.join(state_folder("trust"), _sha256(os.fsencode(location)) + ".json")


def _sha256(content: bytes) -> str:
    import hashlib

    return hashlib.sha256(content).hexdigest()
