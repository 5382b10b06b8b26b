"""Where a workspace's pending changes are kept, and who may touch them. docs/review.md describes the format."""

from __future__ import annotations

import fcntl
import json
import os
import stat
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.host import sessions
from kidglove.policy.paths import state_folder, write_atomically
from kidglove.text import printable

VERSION = 1
_ID_LENGTH = 8


class ChangeStore:
    """One workspace's changes and applies. Entering it waits for whoever else is in it."""

    def __init__(self, workspace: str, folder: str) -> None:
        self.workspace = workspace
        self.folder = folder
        self.changes = f"{folder}/changes"
        self.applies = f"{folder}/applies"
        self.locks: list[int] = []

    @classmethod
    def of(cls, workspace: str) -> ChangeStore:
        workspace = os.path.realpath(workspace)
        return cls(workspace, f"{state_folder('review')}/{sessions.label_for(workspace)}")

    def __enter__(self) -> ChangeStore:
        while not self.locks:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            try:
                lock = _lock(self.folder, fcntl.LOCK_EX)
            except FileNotFoundError:
                continue  # It was empty, and was removed meanwhile.
            self.locks.append(lock)
        try:
            for folder in (self.changes, self.applies):
                os.makedirs(folder, 0o700, exist_ok=True)
        except BaseException:
            self.__exit__()  # or the next attempt would wait for this one's lock
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for folder in (self.changes, self.applies, self.folder):
                os.rmdir(folder)
        except OSError:
            pass  # Something is kept.
        while self.locks:
            os.close(self.locks.pop())

    def change(self, id: str) -> str:
        return f"{self.changes}/{id}"

    def ids(self) -> list[str]:
        """The latest comes last."""
        used = {}
        for name in filter(is_id, os.listdir(self.changes)):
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
            try:
                if ChangeStore.of(folder).ids():
                    return folder
            except FileNotFoundError:
                continue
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
        try:
            self.locks.append(_lock(self.change(id), fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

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


def _lock(folder: str, how: int) -> int:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, how)
        if not os.path.samestat(os.fstat(lock), os.lstat(folder)):
            raise FileNotFoundError(folder)
    except BaseException:
        os.close(lock)
        raise
    return lock
