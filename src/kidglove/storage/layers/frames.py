"""The envelope of an exported snapshot: a first line, then sections of compressed frames.

A frame is its length in four bytes, that much zlib data, and the SHA-256 of the previous digest, the length and
the data. An empty frame ends a section. No byte is handed on before its digest has been checked.
"""

from __future__ import annotations

import os
import zlib
from hashlib import sha256

from kidglove.errors import KidgloveError
from kidglove.storage.layers.tar import malformed

_KIND = b"kidglove snapshot "
FIRST_LINE = _KIND + b"1\n"
FRAME = 1 << 20


class Writer:
    def __init__(self, file: int) -> None:
        self._file = file
        self._digest = self._put(FIRST_LINE)
        self._waiting = bytearray()

    def write(self, data: bytes) -> None:
        self._waiting += data
        while len(self._waiting) >= FRAME:
            self._flush()

    def end_section(self) -> None:
        if self._waiting:
            self._flush()
        self._frame(b"")

    def _flush(self) -> None:
        self._frame(zlib.compress(self._waiting[:FRAME], 1))
        del self._waiting[:FRAME]

    def _frame(self, packed: bytes) -> None:
        frame = len(packed).to_bytes(4, "little") + packed
        self._digest = sha256(self._digest + frame).digest()
        self._put(frame + self._digest)

    def _put(self, data: bytes) -> bytes:
        done = 0
        while done < len(data):
            done += os.write(self._file, data[done:])
        return data


class Reader:
    """Reads nothing ahead, so between sections another can take over, given `digest`."""

    def __init__(self, file: int, digest: bytes | None = None) -> None:
        self._file = file
        self._data, self._offset, self._ended = b"", 0, False
        self.digest = digest or self._first_line()

    def read(self, size: int) -> bytes:
        """Empty at the end of a section."""
        if self._offset >= len(self._data) and not self._ended:
            self._data, self._offset = self._frame(), 0
            self._ended = not self._data
        piece = self._data[self._offset : self._offset + size]
        self._offset += len(piece)
        return piece

    def end_section(self) -> None:
        if self.read(FRAME).strip(b"\0") or self.read(FRAME).strip(b"\0") or self.read(1):
            raise malformed("has more in it than it should")
        self._ended = False

    def end(self) -> None:
        if os.read(self._file, 1):
            raise malformed("has more in it than it should")

    def _first_line(self) -> bytes:
        line = self._take(len(FIRST_LINE))
        if not line.startswith(_KIND):
            raise KidgloveError("that file is not a snapshot: give one that `kidglove snapshot export` wrote")
        if line != FIRST_LINE:
            raise KidgloveError("that snapshot is in a format that this kidglove does not know: upgrade kidglove")
        return line

    def _frame(self) -> bytes:
        prefix = self._exactly(4)
        length = int.from_bytes(prefix, "little")
        if length > 2 * FRAME:
            raise malformed("has been altered")
        packed = self._exactly(length)
        self.digest = sha256(self.digest + prefix + packed).digest()
        if self._exactly(len(self.digest)) != self.digest:
            raise malformed("has been altered")
        if not packed:
            return b""
        inflater = zlib.decompressobj()
        try:
            data = inflater.decompress(packed, FRAME + 1)
        except zlib.error:
            data = b""
        if not inflater.eof or not 0 < len(data) <= FRAME:
            raise malformed("has a frame that makes no sense")
        return data

    def _exactly(self, size: int) -> bytes:
        if len(data := self._take(size)) < size:
            raise malformed("is cut off")
        return data

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (piece := os.read(self._file, size - len(data))):
            data += piece
        return data
