"""What an owner and a guest say to each other. No I/O happens here.

Each request has a byte stream of its own, so requests share no state, a slow reader holds up only its own
command, and hanging up cancels. Only bytes cross: a back end may carry the streams however it can.

A frame is a kind (1 byte), a length (4 bytes, little-endian) and a payload.

    run      REQUEST, INPUT*, END?   ->   STARTED?, (STDOUT | STDERR)*, EXITED
    read     REQUEST                 ->   STDOUT*, DONE
    write    REQUEST                 ->   STARTED; then INPUT*, END   ->   DONE
    entries  REQUEST                 ->   STARTED?, STDOUT*, DONE; a write or a tunnel takes INPUT*, END?
    control  REQUEST                 ->   DONE

FAILED, with an errno, may take the place of any last frame. The guest trusts its owner, so a request is a
marshalled dict. The owner does not trust the guest, so all that comes back is raw bytes or a fixed-size number.
"""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REQUEST, INPUT, END, STARTED, STDOUT, STDERR, EXITED, DONE, FAILED = range(1, 10)

HEADER_SIZE = 5
MAX_PAYLOAD = 1 << 20
MAX_REQUEST = 16 << 20

LIMITS = (None, "timeout", "memory", "pids", "disk", "output")
# Refused during a hold: the requests that start something, or that show what is inside.
HELD_BACK = ("run", "read", "write", "entries", "freeze")
FIELDS = 10  # of each entry that a listing or a watch reports
CHANGES = (b"create", b"write", b"remove", b"rename", b"chmod")
# A persistent shell numbers its calls in the limit on resident memory, which Linux has ignored since 2.4.30.
FIRST_CALL_MARK = 1 << 40  # in KiB, as `ulimit -m` takes it


class ProtocolError(Exception):
    pass


def header(kind: int, length: int) -> bytes:
    return bytes((kind,)) + length.to_bytes(4, "little")


def frame(kind: int, payload: bytes = b"") -> bytes:
    return header(kind, len(payload)) + payload


def request(**fields: Any) -> bytes:
    return frame(REQUEST, marshal.dumps(fields))


def parse_request(payload: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = marshal.loads(payload)
    return fields


def exited(status: int, limit: str | None, others_alive: bool) -> bytes:
    return frame(EXITED, bytes((status, LIMITS.index(limit), others_alive)))


def parse_exited(payload: bytes) -> tuple[int, str | None, bool]:
    if len(payload) != 3 or payload[1] >= len(LIMITS):
        raise ProtocolError("a malformed exit status")
    return payload[0], LIMITS[payload[1]], bool(payload[2])


def usage(ticks: int, memory: int) -> bytes:
    return frame(DONE, ticks.to_bytes(8, "little") + memory.to_bytes(8, "little"))


def parse_usage(payload: bytes) -> tuple[int, int]:
    if len(payload) != 16:
        raise ProtocolError("a malformed account of usage")
    return int.from_bytes(payload[:8], "little"), int.from_bytes(payload[8:], "little")


def failed(error: OSError) -> bytes:
    return frame(FAILED, bytes((min(error.errno or 0, 255),)))


def parse_failed(payload: bytes) -> int:
    if len(payload) != 1:
        raise ProtocolError("a malformed error number")
    return payload[0]


class Decoder:
    """Splits a byte stream into frames. Data frames come out in pieces as they arrive, and are never held."""

    def __init__(self, max_held: int = 16) -> None:
        self._max_held = max_held
        self._held = bytearray()
        self._kind: int | None = None
        self._missing = HEADER_SIZE

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        frames = []
        at = 0
        while at < len(data):
            piece = data[at : at + self._missing]
            at += len(piece)
            self._missing -= len(piece)
            if self._kind in (INPUT, STDOUT, STDERR):
                frames.append((self._kind, piece))
            else:
                self._held += piece
            if not self._missing and self._kind is None:
                self._begin()
            if not self._missing and self._kind is not None:
                if self._kind not in (INPUT, STDOUT, STDERR):
                    frames.append((self._kind, bytes(self._held)))
                self._held.clear()
                self._kind, self._missing = None, HEADER_SIZE
        return frames

    @property
    def data_to_come(self) -> tuple[int, int]:
        """The kind of the data frame under way and how much of it is missing, or zeros."""
        return (self._kind, self._missing) if self._kind in (STDOUT, STDERR) else (0, 0)

    def skip(self, size: int) -> None:
        """That much of the data frame was taken from the stream by other means."""
        self._missing -= size
        if not self._missing:
            self._kind, self._missing = None, HEADER_SIZE

    def _begin(self) -> None:
        self._kind, self._missing = self._held[0], int.from_bytes(self._held[1:], "little")
        self._held.clear()
        most = MAX_PAYLOAD if self._kind in (INPUT, STDOUT, STDERR) else self._max_held
        if not REQUEST <= self._kind <= FAILED or self._missing > most:
            raise ProtocolError("a malformed frame")
