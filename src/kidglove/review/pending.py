"""A pending change, as a sandbox in review mode holds it."""

from __future__ import annotations

import time

from kidglove.review import store, terms, upkeep
from kidglove.review.store import Shelf
from kidglove.workspace.exposure import expose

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
        self._has_begun = False
        self._count = 0

    @classmethod
    def open(cls, workspace: str, *, fresh: bool = False) -> Pending:
        """The folder's latest pending change, or a new one."""
        with Shelf.of(workspace) as shelf:
            upkeep.recover(shelf)
            ids = [] if fresh else shelf.ids()
            id = ids[-1] if ids else store.new_id()
            if not ids:
                shelf.create(id, terms.initial(shelf.workspace))
            shelf.require(id)
            if ids:
                upkeep.settle(shelf, id, keep_empty=True)  # The last run may have been killed before its `end`.
            return cls(shelf, id, shelf.locks.pop())

    def begin(self, policy: Policy, covered: Collection[str], since_ns: int | None = None) -> None:
        """Call before the mount. `covered` are the host paths that are masked or locked.

        Calling it again adds to them, and keeps the earlier time.
        """
        path = f"{self.folder}/change.json"
        stored = store.load(path)
        since_ns = time.time_ns() if since_ns is None else since_ns
        if self._has_begun:
            since_ns = min(since_ns, stored["since_ns"])
        rules = expose(self._shelf.workspace, policy, can_cover=True).rules
        store.save(path, terms.extended(stored, rules, covered) | {"since_ns": since_ns})
        self._has_begun = True

    def end(self) -> int:
        """Call once no process is left. Returns how many paths differ; if none does, the change is dropped."""
        if self._lock is not None:
            with self._shelf as shelf:
                shelf.locks.append(self._lock)
                self._lock = None
                self._count = upkeep.settle(shelf, self.id)
        return self._count
