"""A pending change, as a sandbox in review mode holds it."""

from __future__ import annotations

import time
from collections.abc import Collection

from kidglove.policy.model import Policy
from kidglove.storage import workspace_store
from kidglove.storage.changes import constraints, flushing, gc
from kidglove.storage.workspace_store import WorkspaceStore


class Pending:
    """`folder`/upper is the overlay's upper layer. The change is locked from `open` to `end`."""

    def __init__(self, store: WorkspaceStore, id: str, lock: int) -> None:
        self.id = id
        self.folder = store.change(id)
        self._store = store
        self._lock: int | None = lock
        self._count = 0

    @classmethod
    def open(cls, workspace: str, *, fresh: bool = False) -> Pending:
        """The folder's latest pending change, or a new one."""
        with gc.recovered(workspace) as store:
            ids = [] if fresh else store.ids()
            id = ids[-1] if ids else workspace_store.new_id()
            if not ids:
                store.create(id, constraints.initial(store.workspace))
            store.require(id)
            if ids:
                gc.require_whole(store, id)
                gc.settle(store, id, keep_empty=True)  # The last run may have been killed before its `end`.
            return cls(store, id, store.locks.pop())

    def begin(self, policy: Policy, masked_or_locked: Collection[str]) -> None:
        """Call before the mount. `masked_or_locked` are paths of the host."""
        path = f"{self.folder}/change.json"
        flushing.mark(self.folder)
        workspace_store.save(
            path,
            constraints.extended(workspace_store.load(path), policy, masked_or_locked) | {"since_ns": time.time_ns()},
        )
        gc.take_reserve(self.folder)

    def end(self) -> int:
        """Call once no process is left. Returns how many paths differ; if none does, the change is dropped."""
        if self._lock is not None:
            with self._store as store:
                store.locks.append(self._lock)
                self._lock = None
                self._count = gc.settle(store, self.id)
        return self._count
