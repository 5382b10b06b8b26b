"""The answers "always", kept for each workspace where no sandbox can see them."""

from __future__ import annotations

import fcntl
import json
import os

from kidglove.errors import PolicyError
from kidglove.host.sessions import label_for
from kidglove.policy.places import state_folder, write_atomically
from kidglove.record import Record
from kidglove.text import printable

VERSION = 1


class Saved(Record):
    commands: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    git: tuple[str, ...] = ()  # "commit", or nothing

    def __or__(self, other: Saved) -> Saved:
        pairs = zip(self._asdict().values(), other._asdict().values(), strict=True)
        return Saved(*(tuple(dict.fromkeys(ours + theirs)) for ours, theirs in pairs))


def load(workspace: str | None) -> Saved:
    if workspace is None:
        return Saved()
    path = _path(workspace)
    try:
        with open(path, "rb") as file:
            return _parse(json.load(file))
    except FileNotFoundError:
        return Saved()
    except (OSError, ValueError, RecursionError) as problem:
        cause = f"the saved answers in {path} cannot be read ({problem})"
        raise PolicyError(printable(f"{cause}: mend the file, or run `kidglove approve --forget`")) from None


def add(workspace: str, more: Saved) -> None:
    folder = os.open(state_folder("answers"), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        document = {"version": VERSION, "workspace": workspace, **(load(workspace) | more)._asdict()}
        write_atomically(_path(workspace), json.dumps(document, indent=2).encode() + b"\n")
    finally:
        os.close(folder)


def forget(workspace: str) -> bool:
    try:
        os.unlink(_path(workspace))
    except FileNotFoundError:
        return False
    return True


def _path(workspace: str) -> str:
    return f"{state_folder('answers')}/{label_for(workspace)}.json"


def _parse(document: object) -> Saved:
    if not isinstance(document, dict) or document.get("version") != VERSION:
        raise ValueError(f"this kidglove reads version {VERSION}")
    lists = [document.get(name, []) for name in Saved._fields]
    if not all(isinstance(each, list) and all(isinstance(entry, str) for entry in each) for each in lists):
        raise ValueError("expected lists of strings")
    return Saved(*map(tuple, lists))
