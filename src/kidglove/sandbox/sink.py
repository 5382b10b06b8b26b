"""A descriptor of the caller's that a command's output is written to. It is never handed to the sandbox."""

from __future__ import annotations

import os
import select
import stat

from kidglove.core.posix import IS_LINUX, enlarge


class Sink:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._can_splice = IS_LINUX and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        self._enlarged = False

    def write(self, data: bytes) -> None:
        unwritten = memoryview(data)
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except BlockingIOError:  # Node leaves shared pipes non-blocking.
                waiter = select.poll()
                waiter.register(self._descriptor, select.POLLOUT)
                waiter.poll()

    def splice(self, source: int, most: int) -> int:
        """Move bytes inside the kernel, without copying them. 0 means that they must be read and written."""
        if not self._can_splice:
            return 0
        if not self._enlarged:
            self._enlarged = True
            enlarge(self._descriptor)
        try:
            return os.splice(source, self._descriptor, most)
        except OSError:
            return 0  # `write` will meet the same trouble, and deal with it.
