"""Making a change out of a snapshot's layers, for a sandbox that has no pending change of its own."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.storage import workspace_store
from kidglove.storage.changes import change_actions, flushing, gc
from kidglove.storage.changes.compare import EARLY
from kidglove.storage.layers.snapshots import Snapshot, flatten
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.text import printable

# A snapshot, and the time before which its sandbox had changed nothing that the snapshots before it lack.
DatedSnapshot = tuple[Snapshot, int]
_PART = "workspace"


def patch(snapshot: Snapshot, constraints: dict[str, Any], noted: str | None = None) -> bytes:
    """No command ever takes this for a pending change. `noted` is a folder with the notes of its run."""
    with _draft(constraints) as (store, draft):
        _fill(store, draft, snapshot, constraints)
        if _take_notes(noted, store.change(draft)):
            gc.settle(store, draft, keep_empty=True)
        return change_actions.compare(store, draft, binary=True).patch


def keep(snapshots: Sequence[DatedSnapshot], constraints: dict[str, Any], noted: str | None = None) -> str | None:
    """Make the last snapshot a pending change. Returns its id, unless it changes nothing.

    Each path is compared with the host as of the first snapshot that has it, just as with several runs.
    """
    with _draft(constraints) as (store, draft):
        count = 0
        for snapshot, since_ns in snapshots:
            _fill(store, draft, snapshot, constraints | {"since_ns": since_ns})
            _take_notes(noted if snapshot is snapshots[-1][0] else None, store.change(draft))
            count = gc.settle(store, draft, keep_empty=True)
        if not count:
            return None
        id = workspace_store.new_id()
        flushing.flush_all(store.change(draft))
        os.rename(store.change(draft), store.change(id))
        flushing.flush_names(store.changes)
        return id


def _take_notes(noted: str | None, folder: str) -> bool:
    if not noted or not os.path.exists(f"{noted}/{EARLY}"):
        return False
    with suppress(shutil.Error, FileNotFoundError):  # The sandbox is still running, and a copy may be half made.
        shutil.copytree(f"{noted}/originals", f"{folder}/originals", dirs_exist_ok=True)
    shutil.copyfile(f"{noted}/{EARLY}", f"{folder}/{EARLY}")
    return True


@contextmanager
def _draft(constraints: dict[str, Any]) -> Iterator[tuple[WorkspaceStore, str]]:
    """Its name is no id, so what a kill leaves of it is swept away."""
    try:
        with gc.recovered(constraints["workspace"]) as store:
            try:
                yield store, f"{workspace_store.new_id()}.draft"
            finally:
                gc.sweep(store)
    except OSError as error:
        raise KidgloveError(f"the sandbox's changes could not be read: {printable(str(error))}") from None


def _fill(store: WorkspaceStore, draft: str, snapshot: Snapshot, constraints: dict[str, Any]) -> None:
    upper = f"{store.change(draft)}/upper"
    if os.path.exists(upper):
        workspace_store.drop(upper)
    store.create(draft, constraints)
    flatten(snapshot, _PART, upper)
