"""The guest's end of one request's byte stream. It never blocks."""

from __future__ import annotations

import fcntl
import os
import select
import termios

from kidglove.core import protocol
from kidglove.core.posix import IS_LINUX

_SPLICE_FROM = 1 << 14
_CHUNK = 1 << 16


class Link:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.lost = False
        self._decoder = protocol.Decoder(protocol.MAX_REQUEST)
        self._unsent = b""
        # The rest of a frame that is still in a pipe: (pipe, bytes).
        self._owed = (-1, 0)

    @property
    def congested(self) -> bool:
        return bool(self._unsent or self._owed[1])

    def interest(self, *, reading: bool) -> int:
        """A hang-up is reported whatever the mask."""
        return (select.POLLIN if reading else 0) | (select.POLLOUT if self.congested else 0)

    def receive(self) -> list[tuple[int, bytes]]:
        try:
            data = os.read(self.descriptor, _CHUNK)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            self.abandon()
        return self._decoder.feed(data)

    def send(self, data: bytes) -> None:
        """Not while congested."""
        self._unsent = b"" if self.lost else data
        self.flush()

    def forward(self, kind: int, source: int, *, is_pipe: bool) -> int:
        """Send what `source` holds as one frame and return its size, 0 at its end. Not while congested."""
        may_splice = IS_LINUX and is_pipe and not self.lost
        if may_splice and (size := min(waiting(source), protocol.MAX_PAYLOAD)) >= _SPLICE_FROM:
            # Bulk output moves from pipe to socket inside the kernel, without being copied.
            self._owed = (source, size)
            self.send(protocol.header(kind, size))
            return size
        data = os.read(source, _CHUNK)
        if data:
            self.send(protocol.frame(kind, data))
        return len(data)

    def flush(self) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[os.write(self.descriptor, self._unsent) :]
            while self._owed[1]:
                self._splice()
        except BlockingIOError:
            pass
        except OSError:
            self.abandon()

    def _splice(self) -> None:
        pipe, size = self._owed
        if not waiting(pipe):
            # A command can open its own pipe for reading, and has taken bytes that the header promised.
            self._owed, self._unsent = (-1, 0), bytes(size)
            return
        self._owed = (pipe, size - os.splice(pipe, self.descriptor, size, flags=os.SPLICE_F_NONBLOCK))

    def abandon(self) -> None:
        self.lost, self._unsent, self._owed = True, b"", (-1, 0)

    def close(self) -> None:
        self.abandon()
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def waiting(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), "little")
