"""A pending change, as a sandbox in review mode holds it."""

from __future__ import annotations

import time

from kidglove.storage.changes import change_store, constraints, flushing, gc
from kidglove.storage.changes.change_store import Shelf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from kidglove.policy.model import Policy


class Pending:
    """`folder`/upper is the overlay's upper layer. The change is locked from `open` to `end`."""

    def __init__(self, shelf: Shelf, id: str, lock: int) -> None:
        self.id = id
        self.folder = shelf.change(id)
        self._shelf = shelf
        self._lock: int | None = lock
        self._count = 0

    @classmethod
    def open(cls, workspace: str, *, fresh: bool = False) -> Pending:
        """The folder's latest pending change, or a new one."""
        with Shelf.of(workspace) as shelf:
            gc.recover(shelf)
            ids = [] if fresh else shelf.ids()
            id = ids[-1] if ids else change_store.new_id()
            if not ids:
                shelf.create(id, constraints.initial(shelf.workspace))
            shelf.require(id)
            if ids:
                gc.require_whole(shelf, id)
                gc.settle(shelf, id, keep_empty=True)  # The last run may have been killed before its `end`.
            return cls(shelf, id, shelf.locks.pop())

    def begin(self, policy: Policy, covered: Collection[str]) -> None:
        """Call before the mount. `covered` are the host paths that are masked or locked."""
        path = f"{self.folder}/change.json"
        flushing.mark(self.folder)
        change_store.save(
            path, constraints.extended(change_store.load(path), policy, covered) | {"since_ns": time.time_ns()}
        )

    def end(self) -> int:
        """Call once no process is left. Returns how many paths differ; if none does, the change is dropped."""
        if self._lock is not None:
            with self._shelf as shelf:
                shelf.locks.append(self._lock)
                self._lock = None
                self._count = gc.settle(shelf, self.id)
        return self._count
