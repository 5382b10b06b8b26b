"""A workspace's part of the store: its steps and pending changes, and who may touch them."""

from __future__ import annotations

import json
import os
import stat
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.host import sessions, store
from kidglove.policy.paths import write_atomically
from kidglove.text import printable
from kidglove.workspace import host_files

VERSION = 1
_ID_LENGTH = 8


class WorkspaceStore:
    """Entering it waits for whoever else is in it."""

    def __init__(self, workspace: str, folder: str) -> None:
        self.workspace = workspace
        self.folder = folder
        self.changes = f"{folder}/changes"
        self.steps = f"{folder}/steps"
        self.unfinished = f"{folder}/unfinished"  # a link to the step of an apply or undo that is under way
        self.version_1 = store.version_1_of(folder)
        self.locks: list[int] = []

    @classmethod
    def of(cls, workspace: str) -> WorkspaceStore:
        workspace = os.path.realpath(workspace)
        return cls(workspace, store.workspace_folder(workspace))

    def __enter__(self) -> WorkspaceStore:
        lock = store.lock(self.folder, waits=True)
        assert lock is not None
        self.locks.append(lock)
        return self

    def __exit__(self, *_: object) -> None:
        while self.locks:
            os.close(self.locks.pop())

    def change(self, id: str) -> str:
        return f"{self.changes}/{id}"

    def ids(self) -> list[str]:
        """The latest comes last."""
        used = {}
        for name in filter(is_id, host_files.names_in(self.changes)):
            try:
                used[name] = os.stat(f"{self.change(name)}/change.json").st_mtime_ns
            except FileNotFoundError:
                continue
        return sorted(used, key=lambda name: used[name])

    def find(self, id: str | None) -> str:
        ids = self.ids()
        if not ids:
            fix = "make one with `kidglove run --review`"
            if above := self._pending_above():
                fix = f"there is one in {printable(above)}, so run this there, or name that folder with -C"
            raise KidgloveError(f"no change is pending in {printable(self.workspace)}: {fix}")
        if id is not None and not is_id(id.lower()):
            raise KidgloveError(f"'{printable(id)}' is not the ID of a change, and a change is discarded whole")
        if id is not None and id.lower() not in ids:
            raise KidgloveError(f"no change {id} is pending here, only {', '.join(ids)}. For a path, write ./{id}")
        return ids[-1] if id is None else id.lower()

    def _pending_above(self) -> str | None:
        folder = self.workspace
        while folder != (folder := os.path.dirname(folder)):
            above = WorkspaceStore.of(folder)
            if above.ids() or host_files.names_in(f"{above.version_1}/changes"):
                return folder
        return None

    def create(self, id: str, constraints: dict[str, Any]) -> None:
        """It counts as a change once change.json is there."""
        upper, status = f"{self.change(id)}/upper", os.stat(self.workspace)
        os.makedirs(self.change(id), 0o700, exist_ok=True)
        os.makedirs(upper, 0o700, exist_ok=True)
        try:
            os.chown(upper, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        except OSError:
            pass  # The user is not in that group.
        os.chmod(upper, stat.S_IMODE(status.st_mode))
        save(f"{self.change(id)}/change.json", constraints)

    def claim(self, id: str) -> bool:
        """Lock a change until the store is left. False if a sandbox has it."""
        lock = store.lock(self.change(id), waits=False)
        self.locks += [] if lock is None else [lock]
        return lock is not None

    def require(self, id: str) -> None:
        if not self.claim(id):
            raise KidgloveError(f"the pending change {id} is in use by a sandbox: wait for that to end, or stop it")


def is_id(text: str) -> bool:
    return len(text) == _ID_LENGTH and not text.strip("0123456789abcdef")


def new_id() -> str:
    return os.urandom(_ID_LENGTH // 2).hex()


def drop(folder: str) -> None:
    """Renamed first, so that a kill never leaves half of it in use."""
    parent = os.path.dirname(folder)
    dropped = f"{parent}/{os.urandom(8).hex()}.dropped"
    os.rename(folder, dropped)
    sessions.remove_tree(dropped)


def save(path: str, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(record | {"version": VERSION}).encode())


def load(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except ValueError:
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise KidgloveError(f"{printable(path)} is damaged: copy what you need from its folder, then remove the folder")
    if record["version"] > VERSION:
        raise KidgloveError(f"{printable(path)} was written by a newer kidglove: upgrade to use it")
    return record
