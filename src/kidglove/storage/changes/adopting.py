"""Making a change out of a snapshot's layers, for a sandbox that has no pending change of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.storage.changes import actions, change_store, flushing, gc
from kidglove.storage.changes.change_store import Shelf
from kidglove.storage.layers.snapshots import Snapshot, flatten
from kidglove.text import printable

# A snapshot, and the time before which its sandbox had changed nothing that the stages before it lack.
Stage = tuple[Snapshot, int]
_PART = "workspace"


def patch(snapshot: Snapshot, terms: dict[str, Any]) -> bytes:
    """No command ever takes this for a pending change."""
    with _draft(terms) as (shelf, draft):
        _fill(shelf, draft, snapshot, terms)
        return actions.compare(shelf, draft, binary=True).patch


def keep(stages: Sequence[Stage], terms: dict[str, Any]) -> str | None:
    """Make the last stage a pending change. Returns its id, unless it changes nothing.

    Each path is held against the host as of the first stage that has it, just as with several runs.
    """
    with _draft(terms) as (shelf, draft):
        count = 0
        for snapshot, since_ns in stages:
            _fill(shelf, draft, snapshot, terms | {"since_ns": since_ns})
            count = gc.settle(shelf, draft, keep_empty=True)
        if not count:
            return None
        id = change_store.new_id()
        flushing.flush_all(shelf.change(draft))
        os.rename(shelf.change(draft), shelf.change(id))
        flushing.flush_names(shelf.changes)
        return id


@contextmanager
def _draft(terms: dict[str, Any]) -> Iterator[tuple[Shelf, str]]:
    """Its name is no id, so what a kill leaves of it is swept away."""
    try:
        with Shelf.of(terms["workspace"]) as shelf:
            gc.recover(shelf)
            try:
                yield shelf, f"{change_store.new_id()}.draft"
            finally:
                gc.sweep(shelf)
    except OSError as error:
        raise KidgloveError(f"the sandbox's changes could not be read: {printable(str(error))}") from None


def _fill(shelf: Shelf, draft: str, snapshot: Snapshot, terms: dict[str, Any]) -> None:
    upper = f"{shelf.change(draft)}/upper"
    if os.path.exists(upper):
        change_store.drop(upper)
    shelf.create(draft, terms)
    flatten(snapshot, _PART, upper)
