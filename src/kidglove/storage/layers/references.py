"""Which snapshots some living process still needs.

A hold is a shared lock on one byte of one file, so any number of them costs one descriptor, and the kernel lets
go of them however the process ends.
"""

from __future__ import annotations

import fcntl
import os
import threading
from contextlib import contextmanager

from kidglove.core.linux.syscall import words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class _Holds:
    """This process's, by store."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, int] = {}
        self._counts: dict[str, dict[str, int]] = {}
        self._for_child: dict[str, int] = {}
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child)

    def add(self, root: str, identity: str) -> None:
        """Waits if the snapshot is being cleared away, so look for it afterwards."""
        with self._lock:
            if root not in self._files:
                self._files[root], self._counts[root] = _open(root), {}
            counts = self._counts[root]
            if identity not in counts:
                _set(self._files[root], identity, fcntl.F_RDLCK, fcntl.F_OFD_SETLKW)
            counts[identity] = counts.get(identity, 0) + 1

    def drop(self, root: str, identity: str) -> bool:
        """Whether that was this process's last hold on it."""
        with self._lock:
            counts = self._counts[root]
            counts[identity] -= 1
            if counts[identity]:
                return False
            del counts[identity]
            _set(self._files[root], identity, fcntl.F_UNLCK)
            if not counts:
                del self._counts[root]
                os.close(self._files.pop(root))
            return True

    def _before_fork(self) -> None:
        """The child gets locks of its own, taken now so that there is no moment without them."""
        self._lock.acquire()
        for root, counts in self._counts.items():
            try:
                self._for_child[root] = _open(root)
                for identity in counts:
                    _set(self._for_child[root], identity, fcntl.F_RDLCK)
            except OSError:
                continue  # The store has been deleted.

    def _in_child(self) -> None:
        for root, own in self._for_child.items():
            os.dup2(own, self._files[root], inheritable=False)
        self._after_fork()

    def _after_fork(self) -> None:
        while self._for_child:
            os.close(self._for_child.popitem()[1])
        self._lock.release()


@contextmanager
def unheld(root: str, identity: str) -> Iterator[bool]:
    """Whether nobody holds it. If so, nobody can until the block ends."""
    file = _open(root)
    try:
        try:
            _set(file, identity, fcntl.F_WRLCK)
            free = True
        except (BlockingIOError, PermissionError):
            free = False
        yield free
    finally:
        _set(file, identity, fcntl.F_UNLCK)  # Closing would not do, had another thread forked meanwhile.
        os.close(file)


def _open(root: str) -> int:
    return os.open(f"{root}/holds", os.O_RDWR | os.O_CREAT, 0o600)


def _set(file: int, identity: str, kind: int, command: int = fcntl.F_OFD_SETLK) -> None:
    fcntl.fcntl(file, command, words(kind, int(identity, 16) >> 2, 1, 0))  # struct flock


holds = _Holds()
