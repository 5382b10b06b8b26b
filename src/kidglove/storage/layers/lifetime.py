"""Clearing a snapshot away once the last object that stands for it has gone.

A finalizer can run in the midst of anything, so it only leaves a note. A thread acts on the notes.
"""

from __future__ import annotations

import _thread
import atexit
import os
import weakref
from collections import deque

from kidglove.errors import KidgloveError
from kidglove.storage.layers.references import holds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.storage.layers.snapshot_store import Store


class Hold:
    """Keeps a snapshot, or the draft of one, for as long as this object lives."""

    def __init__(self, store: Store, identity: str) -> None:
        self.store, self.id = store, identity
        holds.add(store.root, identity)
        self._finalizer = weakref.finalize(self, reaper.note, store, identity)
        self._finalizer.atexit = False
        reaper.living.add(self)

    def release(self) -> None:
        if self._finalizer.detach() and holds.drop(self.store.root, self.id):
            _try_to_clear(self.store, self.id)


class _Reaper:
    def __init__(self) -> None:
        self.living: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._notes: deque[tuple[Store, str]] = deque()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._at_exit)

    def _reset(self) -> None:
        self._working = _thread.allocate_lock()
        self._called = False

    def note(self, store: Store, identity: str) -> None:
        self._notes.append((store, identity))
        if not self._called:
            self._called = True
            try:
                _thread.start_new_thread(self.catch_up, ())
            except RuntimeError:
                self._called = False  # No thread is to be had. The next note, or `collect`, does the work.

    def catch_up(self) -> int:
        cleared = 0
        with self._working:
            self._called = False
            while self._notes:
                store, identity = self._notes.popleft()
                cleared += holds.drop(store.root, identity) and _try_to_clear(store, identity)
        return cleared

    def _at_exit(self) -> None:
        for hold in list(self.living):
            hold.release()
        self.catch_up()


def _try_to_clear(store: Store, identity: str) -> bool:
    try:
        return store.clear(identity)
    except (OSError, KidgloveError):
        return False  # It is left for `collect`, which says what is wrong.


reaper = _Reaper()
