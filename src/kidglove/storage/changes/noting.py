"""Noting the host's file soon after a running sandbox first writes to its path, before the person can change it."""

from __future__ import annotations

import os
import stat
import threading
import time
from contextlib import suppress

from kidglove.core.linux.stamps import TICK_NS
from kidglove.storage import workspace_store
from kidglove.storage.changes import baseline, originals
from kidglove.storage.changes.compare import EARLY, Pair
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, join

_PERIOD = 0.05


class Noting:
    """`folder` holds the overlay's upper layer. What this misses is judged by times when the run is over."""

    def __init__(self, folder: str, workspace: str, since_ns: int) -> None:
        self.folder, self._workspace, self._since_ns = folder, workspace, since_ns
        self._notes: dict[str, baseline.Note] = {}
        self._seen: set[str] = set()
        self._listed = {"": 0}  # the layer's folders that the host has too, and their change times
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        with suppress(RuntimeError):  # No more threads can be had.
            threading.Thread(target=self._run, name="kidglove-noting", daemon=True).start()

    def end(self) -> None:
        with self._lock:
            self._has_ended.set()

    def _run(self) -> None:
        took = 0.0
        while not self._has_ended.wait(max(_PERIOD, 20 * took)):
            began = time.thread_time()
            with self._lock, suppress(OSError):
                count = len(self._notes)
                if not self._has_ended.is_set():
                    self._look()
                if len(self._notes) > count:  # at once, in case the client is killed
                    workspace_store.save(f"{self.folder}/{EARLY}", {"paths": self._notes})
            took = time.thread_time() - began

    def _look(self) -> None:
        pending = []
        for folder, known in self._listed.items():
            with suppress(OSError):
                changed = os.lstat(f"{self.folder}/upper/{folder}").st_ctime_ns
                if changed != known:
                    pending.append(folder)
                    self._listed[folder] = changed * (changed < time.time_ns() - TICK_NS)
        if pending:
            with Tree(self._workspace) as host, Tree(os.path.realpath(f"{self.folder}/upper")) as upper:
                while pending:
                    with suppress(OSError):
                        pending += self._note_new(host, upper, pending.pop())

    def _note_new(self, host: Tree, upper: Tree, folder: str) -> list[str]:
        """Returns the folders in it that are to be looked into."""
        inner = []
        for path in {join(folder, name) for name in upper.names(folder)} - self._seen:
            pair = Pair(path, host.look(path), upper.look(path), shadowed=False)
            if pair.new is None:
                continue
            self._seen.add(path)
            if is_folder(pair.old):
                inner += [path] * is_folder(pair.new)
            elif not (pair.old and pair.old.st_size > originals.LARGEST and stat.S_ISREG(pair.old.st_mode)):
                note = baseline.note_of(self.folder, host, pair)
                pair.old = host.look(path)  # It may have changed while it was read.
                is_moved = any(baseline.was_moved_in(host, each, self._since_ns) for each in folders_above(path))
                if not (is_moved or baseline.changed_since(host, upper, pair, self._since_ns)):
                    self._notes[path] = note
        self._listed |= dict.fromkeys(inner, 0)
        return inner
