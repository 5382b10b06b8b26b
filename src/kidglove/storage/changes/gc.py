"""Bringing a store up to date, and keeping it small. The caller has entered it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kidglove.errors import KidgloveError
from kidglove.host import sessions
from kidglove.storage import workspace_store
from kidglove.storage.changes import flushing, host_rights
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.workspace import host_files

_RESERVE = 8 << 20


def recover(store: WorkspaceStore) -> None:
    """Finish or roll back what was interrupted. No sandbox can have that change, as each comes through here."""
    try:
        if os.path.isdir(store.version_1):
            from kidglove.storage.changes import migration

            host_rights.call(migration.migrate, store)
        if os.path.islink(store.unfinished):
            from kidglove.storage.changes import transactions

            host_rights.call(transactions.conclude, store)
    except OSError as error:
        raise KidgloveError(
            f"an apply or undo is unfinished ({error.strerror}): put that right, and `kidglove diff` finishes it"
            " or rolls it back"
        ) from None


@contextmanager
def recovered(workspace: str) -> Iterator[WorkspaceStore]:
    """Enter a workspace's store."""
    with WorkspaceStore.of(workspace) as store:
        recover(store)
        yield store


def settle(store: WorkspaceStore, id: str, *, keep_empty: bool = False) -> int:
    """Count the paths that differ in a change that the caller has claimed."""
    release_reserve(store, id)
    count = host_rights.call(_settle, store, id)
    if not count and not keep_empty:
        discard(store, id)
    elif count:
        flushing.secure(store.change(id))
    return count


def take_reserve(folder: str) -> None:
    """So that a run which fills the disk leaves room to end it, and to apply or mend its change."""
    with suppress(OSError), open(f"{folder}/reserve", "wb") as file:
        room = os.fstatvfs(file.fileno())
        os.posix_fallocate(file.fileno(), 0, min(_RESERVE, room.f_bavail * room.f_frsize // 4))


def release_reserve(store: WorkspaceStore, id: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{store.change(id)}/reserve")


def require_whole(store: WorkspaceStore, id: str) -> None:
    if flushing.is_cut_off(store.change(id)):
        raise KidgloveError(
            f"the machine went down before the pending change {id} was saved, so its files may be incomplete: "
            "take what you need from `kidglove diff`, then `kidglove discard` it"
        )
    flushing.secure(store.change(id))  # what a killed run left


def _settle(store: WorkspaceStore, id: str) -> int:
    names = os.listdir(f"{store.change(id)}/upper")
    if not names and not os.path.exists(f"{store.change(id)}/baseline.json"):
        return 0
    if not os.path.isdir(store.workspace):
        return len(names)
    from kidglove.storage.changes import baseline

    return baseline.settle(store.change(id))


def discard(store: WorkspaceStore, id: str) -> None:
    workspace_store.drop(store.change(id))
    sweep(store)


def sweep(store: WorkspaceStore) -> None:
    host_rights.call(_sweep, store)


def _sweep(store: WorkspaceStore) -> None:
    """Whatever has no change.json was cut short while it was being made or dropped."""
    for name in host_files.names_in(store.changes):
        folder = store.change(name)
        if workspace_store.is_id(name) and os.path.exists(f"{folder}/change.json"):
            _remove_dropped(folder)
        else:
            _remove(folder)


def _remove_dropped(folder: str) -> None:
    for name in os.listdir(folder):
        if name.endswith(".dropped"):
            _remove(f"{folder}/{name}")


def _remove(folder: str) -> None:
    sessions.remove_tree(folder)
    if os.path.exists(folder) and os.geteuid() != 0 and not host_rights.are_borrowed():
        raise PermissionError(folder)  # It holds files of the sandbox's other users.
