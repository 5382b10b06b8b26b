"""Bringing a workspace's folder of version 1 into the store: its changes move, and each of its applies becomes a step.

It can be run again after being interrupted.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
from contextlib import closing, suppress
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.host.nodes import ANYONE, State
from kidglove.storage import workspace_store
from kidglove.storage.changes import flushing, transactions
from kidglove.storage.changes.tree import digest
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.workspace import host_files, steps
from kidglove.workspace.steps import Journal

_WHOLE = ("done", "applied", "undoing")  # the endings of an apply's folder once it has written every path
_UNFINISHED = ("applying", "applied", "undoing")


def migrate(store: WorkspaceStore) -> None:
    old = store.version_1
    os.makedirs(store.changes, 0o700, exist_ok=True)
    os.makedirs(store.steps, 0o700, exist_ok=True)
    for name in host_files.names_in(f"{old}/changes"):
        lock = os.open(f"{old}/changes/{name}", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(f"{old}/changes/{name}", store.change(name))
        except BlockingIOError:
            raise KidgloveError(
                f"an older kidglove is using the pending change {name}: end it, and try again"
            ) from None
        finally:
            os.close(lock)
    names = sorted(name for name in host_files.names_in(f"{old}/applies") if name.partition("-")[0].isdecimal())
    applies = [f"{old}/applies/{name}" for name in names if not name.endswith(".preparing")]
    # Version 1 knew content by its digest. What an apply left is in a later one's copies, or still on the host.
    copies = {
        before["content"]: f"{folder}/{number}"
        for folder in applies
        for number, (_, before, _) in enumerate(workspace_store.load(f"{folder}/apply.json")["steps"])
        if before and stat.S_ISREG(before["mode"])
    }
    for folder in applies:
        _convert(store, folder, copies)
    flushing.flush_all(store.steps)
    workspace_store.drop(old)
    with suppress(OSError):
        os.rmdir(os.path.dirname(old))


def _convert(store: WorkspaceStore, folder: str, copies: dict[str, str]) -> None:
    stem, _, ending = os.path.basename(folder).rpartition(".")
    began, _, id = stem.partition("-")
    record = workspace_store.load(f"{folder}/apply.json")
    workspace = store.workspace = record["terms"]["workspace"]
    for name in steps.names_in(store.steps):  # of an attempt that was interrupted
        if name.startswith(began):
            steps.remove(f"{store.steps}/{name}")
    paths = [f"{workspace}/{path}" for path, _, _ in record["steps"]]
    about = json.dumps({"constraints": record["terms"], "commits": record.get("commits", {})})
    times = [
        (steps.FOLDER_TIME, f"{workspace}/{path}".rstrip("/"), each[1]) for path, each in record["folder_times"].items()
    ]
    with closing(Journal(store.steps, steps.APPLY, f"kidglove apply {id}", began_ns=int(began))) as journal:
        records = [(steps.PENDING, id, about, *paths), *times]
        for number, (path, (_, before, after)) in enumerate(zip(paths, record["steps"], strict=True)):
            old, new = _state(before), _state(after)
            if old.is_file:
                old.size = os.lstat(f"{folder}/{number}").st_size
                journal.keep(f"{folder}/{number}", old, may_link=False)
            if new.is_file:
                _find_content(journal, new, path, after["content"], copies)
            records += [*steps.kept(path, old), (steps.AFTER, path, *new.fields())]
        journal.write(*records, *[(steps.DONE,)] * (ending in _WHOLE))
        journal.note_size()
    if ending in _UNFINISHED and os.path.isdir(workspace):
        for parent in set(map(os.path.dirname, paths)):
            host_files.remove(f"{parent}/.kidglove-{began}")
        host_files.remove(store.unfinished)
        os.symlink(os.path.basename(journal.folder), store.unfinished)
        transactions.conclude(store)


def _state(node: dict[str, Any] | None) -> State:
    if node is None:
        return State()
    text = node["content"] if stat.S_ISLNK(node["mode"]) else ""
    state = State(node["mode"], -1, node["times"][1] if node["times"] else 0, text=text)
    state.user, state.group = node["owner"] or ANYONE
    state.inode = int.from_bytes(os.urandom(7))  # It is no other name of any file.
    state.attributes = {name: bytes.fromhex(value) for name, value in node["attributes"].items()}
    return state


def _find_content(journal: Journal, state: State, path: str, wanted: str, copies: dict[str, str]) -> None:
    """If it is nowhere, the state is like no file, and an undo reports a conflict."""
    for source in filter(None, (path, copies.get(wanted))):
        if (file := host_files.open_file(source)) is None:
            continue
        with open(file, "rb", buffering=0):
            if digest(file) == wanted:
                found = os.fstat(file)
                state.size, state.modified = found.st_size, found.st_mtime_ns
                if source != path or state.size <= steps.LARGEST_INDEX:
                    journal.keep(source, state, may_link=False)
                return
