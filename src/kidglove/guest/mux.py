"""Many byte streams over one, between the bridge outside a runtime and the guest inside it.

A frame is a kind (1 byte), a stream's number and a length (4 bytes each, little-endian), and a payload. A side
sends at most WINDOW bytes of a stream before it is given more credit, so a slow reader holds up only its own stream
and a hostile peer cannot make this side hold more than that.
"""

from __future__ import annotations

import os
import select

from kidglove.core.posix import socket
from kidglove.core.protocol import ProtocolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DATA, CREDIT, HALF_CLOSE, CLOSE = range(1, 5)
# These two open a stream. The bridge numbers its own evenly, and the guest oddly.
REQUEST = 5  # to the guest's server
DIAL = 6  # to "ADDRESS PORT" in the other side's network
# The rest stand alone.
START = 7  # to the guest, with its settings; answered by READY, which is empty or says what failed
READY = 8
LISTEN = 9  # to the guest: catch connections to "ADDRESS PORT"
DATAGRAM = 10  # to or from the resolver; the number is the asking program's port
PAUSE = 11  # to the guest; after PAUSED it sends nothing, so that its memory can be saved between two frames
PAUSED = 12  # the number is 1 if there are processes worth saving, and the payload says what prevents that
CONTINUE = 13  # from the same bridge; START comes from another one. Either is answered by READY.

WINDOW = 1 << 18
MOST_STREAMS = 4096
_HEADER = 9
_LARGEST_FRAME = 1 << 20
_CONGESTED = 1 << 20
_HOPELESS = 1 << 24


class _Stream:
    def __init__(self, end: socket.socket, number: int, *, cancels: bool) -> None:
        self.end = end
        self.number = number
        self.cancels = cancels  # whether a hang-up counts at once, ahead of what is still unread
        self.credit = WINDOW
        self.unwritten = bytearray()
        self.unacknowledged = 0
        self.is_drained = self.is_hung_up = False  # by the local end
        self.is_half_closed = self.is_closed = False  # by the peer


class Mux:
    """`hear` gets each frame that is not part of an open stream. EOFError says that the peer has gone."""

    def __init__(self, reading: int, writing: int, hear: Callable[[int, int, bytes], None], *, first: int) -> None:
        for descriptor in (reading, writing):
            os.set_blocking(descriptor, False)
        self.is_paused = False  # Streams and watched descriptors are left alone meanwhile.
        self.watched: dict[int, Callable[[], None]] = {}  # what to call when each is readable
        self._reading, self._writing = reading, writing
        self._hear = hear
        self._next_number = first
        self._streams: dict[int, _Stream] = {}
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def is_congested(self) -> bool:
        return len(self._unsent) > _CONGESTED

    def send(self, kind: int, number: int = 0, payload: bytes = b"") -> None:
        self._unsent += bytes((kind,)) + number.to_bytes(4, "little") + len(payload).to_bytes(4, "little") + payload
        if len(self._unsent) > _HOPELESS:
            raise ProtocolError("far more than it reads")

    def open(self, end: socket.socket, kind: int, target: bytes = b"") -> None:
        """Takes over `end`, and joins it to whatever the peer makes of `kind` and `target`."""
        number, self._next_number = self._next_number, (self._next_number + 2) % 2**32
        self.send(kind, number, target)
        if stream := self._add(end, number, cancels=kind == REQUEST):
            self._read(stream)

    def accept(self, end: socket.socket | None, number: int) -> None:
        """Answer the peer's `open`. None refuses it."""
        if number in self._streams or number % 2 == self._next_number % 2:
            raise ProtocolError("a stream number that is not its own")
        if end is None:
            self.send(CLOSE, number)
        else:
            self._add(end, number, cancels=False)

    def forget_streams(self) -> None:
        for stream in list(self._streams.values()):
            self._remove(stream)

    def turn(self, timeout: float | None = None) -> None:
        """Wait until something can move, and move it."""
        self._flush()
        wanted = {self._reading: select.POLLIN}
        if self._unsent:
            wanted[self._writing] = wanted.get(self._writing, 0) | select.POLLOUT
        streams = {} if self.is_paused else {each.end.fileno(): each for each in self._streams.values()}
        for descriptor, stream in streams.items():
            events = select.POLLIN * self._may_read(stream) | select.POLLOUT * bool(stream.unwritten)
            if events or not stream.is_hung_up:  # A hang-up is reported whatever the mask, again and again.
                wanted[descriptor] = events
        watched = {} if self.is_paused else dict(self.watched)
        poller = select.poll()
        for descriptor, events in (wanted | dict.fromkeys(watched, select.POLLIN)).items():
            poller.register(descriptor, events)
        ready = dict(poller.poll(None if timeout is None else 1000 * timeout))
        for descriptor, events in ready.items():
            if descriptor in streams:
                if streams[descriptor].number in self._streams:  # A callback may have taken turns of its own.
                    self._attend(streams[descriptor], events)
            elif descriptor in watched and self.watched.get(descriptor) is watched[descriptor]:
                watched[descriptor]()
        if ready.get(self._reading, 0) & ~select.POLLOUT:
            self._receive()
        self._flush()

    def _add(self, end: socket.socket, number: int, *, cancels: bool) -> _Stream | None:
        if len(self._streams) >= MOST_STREAMS:
            end.close()
            self.send(CLOSE, number)
            return None
        end.setblocking(False)
        stream = self._streams[number] = _Stream(end, number, cancels=cancels)
        return stream

    def _remove(self, stream: _Stream) -> None:
        del self._streams[stream.number]
        stream.end.close()

    def _may_read(self, stream: _Stream) -> bool:
        return stream.credit > 0 and not (stream.is_drained or stream.is_closed or self.is_congested)

    def _attend(self, stream: _Stream, events: int) -> None:
        stream.is_hung_up |= bool(events & (select.POLLHUP | select.POLLERR))
        if events & ~select.POLLOUT and self._may_read(stream):
            self._read(stream)
        self._write(stream)

    def _read(self, stream: _Stream) -> None:
        try:
            data = stream.end.recv(stream.credit)
        except BlockingIOError:
            return
        except OSError:
            data, stream.is_hung_up = b"", True
        stream.credit -= len(data)
        stream.is_drained = not data
        self.send(DATA if data else HALF_CLOSE, stream.number, data)

    def _write(self, stream: _Stream) -> None:
        """Also ends a stream that has nothing left to carry."""
        if stream.unwritten:
            try:
                written = stream.end.send(stream.unwritten, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                written = 0
            except OSError:
                written = len(stream.unwritten)
            del stream.unwritten[:written]
            stream.unacknowledged += written
            if stream.unacknowledged >= WINDOW // 4 and not stream.is_closed:
                self.send(CREDIT, stream.number, stream.unacknowledged.to_bytes(4, "little"))
                stream.unacknowledged = 0
        if stream.is_hung_up and (stream.is_drained or stream.cancels) and not stream.is_closed:
            self.send(CLOSE, stream.number, b"!" * stream.cancels)
            self._remove(stream)
        elif stream.is_closed and not stream.unwritten:
            self._remove(stream)
        elif stream.is_half_closed and not stream.unwritten:
            stream.is_half_closed = False
            try:
                stream.end.shutdown(socket.SHUT_WR)
            except OSError:
                pass

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._writing, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            raise EOFError from None

    def _receive(self) -> None:
        try:
            data = os.read(self._reading, WINDOW)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise EOFError
        received = self._received
        received += data
        while len(received) >= _HEADER:
            end = _HEADER + int.from_bytes(received[5:_HEADER], "little")
            if end > _LARGEST_FRAME:
                raise ProtocolError("a malformed frame")
            if len(received) < end:
                return
            kind, number, payload = received[0], int.from_bytes(received[1:5], "little"), bytes(received[_HEADER:end])
            del received[:end]
            if not DATA <= kind <= CLOSE:
                self._hear(kind, number, payload)
            elif number in self._streams:  # If not, this side has closed it meanwhile.
                self._take(self._streams[number], kind, payload)

    def _take(self, stream: _Stream, kind: int, payload: bytes) -> None:
        if kind == DATA:
            stream.unwritten += payload
        elif kind == CREDIT:
            stream.credit += int.from_bytes(payload[:4], "little")
        elif kind == HALF_CLOSE:
            stream.is_half_closed = True
        else:
            stream.is_closed = True
            if payload:  # cancelled
                stream.unwritten.clear()
        if len(stream.unwritten) > WINDOW or stream.credit > WINDOW:
            raise ProtocolError("more than its credit allows")
        if not self.is_paused:
            self._write(stream)
