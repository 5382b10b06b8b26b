"""The disk limit for host folders that are written directly, where no filesystem enforces one."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Callable, Sequence

_BLOCK = 512
_SLACK = 1 << 20  # once over the limit, a command may still write this much while it cleans up


class DiskWatchdog:
    """Limits how much the folders grow.

    Adding up a large tree is slow, so that waits until its filesystems have lost enough free space to matter.
    A limit that was asked for (`exact`) is counted from the start and measured regularly too. The default is
    counted from the first time it is measured, which keeps starting fast and lets it be passed by a sixteenth.
    """

    def __init__(self, folders: Sequence[str], limit: int, *, exact: bool) -> None:
        self.hits = 0
        self._folders = folders
        self._limit = self._threshold = limit
        self._exact = exact
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._filesystems = list({os.stat(folder).st_dev: folder for folder in folders}.values())
        self._free = self._free_space()
        self._may_lose = limit // 16
        self._due = 0.0
        self._baseline: int | None = None
        self.largest_file = 0
        if exact:
            self._baseline, self.largest_file = usage(folders)

    def start(self, on_hit: Callable[[], None]) -> None:
        def watch() -> None:
            while not self._closed.wait(0.02 if self._exact else 0.5):
                # A command's result waits for this lock, so the kill cannot land on the command after it.
                with self._lock:
                    if self.check():
                        on_hit()

        threading.Thread(target=watch, name="kidglove-disk", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def check(self) -> bool:
        """True if the limit has been hit anew."""
        with self._lock:
            free, was_free = self._free_space(), self._free
            self._free = free
            self._may_lose -= max(0, was_free - free)
            started = time.monotonic()
            if self._may_lose > 0 and not (self._exact and free != was_free and started >= self._due):
                return False
            used, _ = usage(self._folders)
            self._due = time.monotonic() + 10 * (time.monotonic() - started)
            if self._baseline is None:
                self._baseline = used
            growth = used - self._baseline
            is_hit = growth >= self._threshold
            self.hits += is_hit
            if is_hit or growth < self._limit:
                self._threshold = growth + _SLACK if is_hit else self._limit
            self._may_lose = self._threshold - growth
            return is_hit

    def _free_space(self) -> int:
        try:
            return sum(room.f_bfree * room.f_frsize for room in map(os.statvfs, self._filesystems))
        except OSError:
            return 0


def usage(folders: Sequence[str]) -> tuple[int, int]:
    """The bytes allocated beneath the folders, and the size of the largest file."""
    used = largest = 0
    seen: set[tuple[int, int]] = set()
    pending = list(folders)
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder or status.st_nlink > 1:
                if (status.st_dev, status.st_ino) in seen:
                    continue
                seen.add((status.st_dev, status.st_ino))
            used += status.st_blocks * _BLOCK
            largest = max(largest, status.st_size)
            if is_folder:
                pending += [f"{path}/{name}" for name in os.listdir(path)]
        except OSError:
            continue
    return used, largest
