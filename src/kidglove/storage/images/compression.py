"""Reading an archive's bytes, however they were compressed."""

from __future__ import annotations

import bz2
import ctypes
import gzip
import hashlib
import io
import lzma
import zlib
from typing import Protocol

from kidglove.errors import KidgloveError

ZSTD_LIBRARY = "libzstd.so.1"
_PIECE = 1 << 17
_ALWAYS_ALLOWED = 256 << 20
_MOST_GROWTH = 200  # real layers grow about threefold
_LARGEST = 128 << 30


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def most_bytes(packed_size: int) -> int:
    """How large an archive of this size may become."""
    return min(_LARGEST, _ALWAYS_ALLOWED + _MOST_GROWTH * packed_size)


class Expanded(io.RawIOBase):
    """The plain bytes of a file. It hashes them, and refuses to give more than `most`."""

    def __init__(self, file: io.BufferedReader, most: int) -> None:
        self._source = _decoder(file) or file
        self._most, self._given = most, 0
        self._hash = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = _PIECE, /) -> bytes:
        try:
            piece = self._source.read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise KidgloveError(f"the archive is cut short or damaged ({error})") from None
        self._given += len(piece)
        if self._given > self._most:
            raise KidgloveError(f"the archive expands to more than {self._most >> 20} MiB, the limit for its size")
        self._hash.update(piece)
        return piece

    def finish(self) -> str:
        """Read what is left, and return the digest of the whole."""
        while self.read():
            pass
        return f"sha256:{self._hash.hexdigest()}"


def is_compressed(file: io.BufferedReader) -> bool:
    return _decoder(file) is not None


def _decoder(file: io.BufferedReader) -> _Readable | None:
    """By content, since media types and file names are often wrong."""
    start = file.peek(10)[:10]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.BZ2File(file)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # a frame, or one to be skipped
        return io.BufferedReader(_Zstd(file))
    return None


class _Window(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


class _Zstd(io.RawIOBase):
    """Over the system's library, which dpkg, rpm and systemd all need. Python has a module only from 3.14."""

    _stream = None

    def __init__(self, file: _Readable) -> None:
        try:
            self._library = ctypes.CDLL(ZSTD_LIBRARY)
        except OSError:
            raise KidgloveError(
                "the archive is compressed with zstd, and there is no decoder: install libzstd (libzstd1 on Debian)"
            ) from None
        self._library.ZSTD_createDStream.restype = ctypes.c_void_p
        self._library.ZSTD_decompressStream.restype = ctypes.c_size_t
        self._stream = ctypes.c_void_p(self._library.ZSTD_createDStream())
        if not self._stream:
            raise MemoryError
        self._file, self._input, self._in_frame = file, _Window(), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        room = (ctypes.c_char * len(buffer)).from_buffer(buffer)
        output = _Window(ctypes.addressof(room), len(buffer), 0)
        while not output.position:
            if self._input.position == self._input.size:
                piece = self._file.read(_PIECE)
                self._input = _Window(piece, len(piece), 0)
                if not piece and not self._in_frame:
                    break
            wanted = self._library.ZSTD_decompressStream(self._stream, ctypes.byref(output), ctypes.byref(self._input))
            if self._library.ZSTD_isError(ctypes.c_size_t(wanted)):
                raise OSError("not valid zstd, or its window is above 128 MiB")
            self._in_frame = wanted != 0
            if self._in_frame and not self._input.size and not output.position:
                raise EOFError("it ends inside a zstd frame")
        return int(output.position)

    def close(self) -> None:
        if self._stream:
            self._library.ZSTD_freeDStream(self._stream)
            self._stream = None
        super().close()
