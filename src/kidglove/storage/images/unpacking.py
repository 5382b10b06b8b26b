"""Turning an archive into a layer of the store, however it was compressed."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import lzma
import os
import socket
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

from kidglove.errors import KidgloveError
from kidglove.storage.images.manifests import mismatch
from kidglove.storage.images.staging import StagingArea, layer_folder
from kidglove.storage.layers import privileged
from kidglove.storage.layers.extract import extract_oci_layer
from kidglove.storage.layers.tar import Readable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 27}  # 128 MiB of memory at most
_PIECE = 1 << 17
_ALWAYS_ALLOWED = 256 << 20
_MOST_GROWTH = 200  # real layers grow about threefold
_LARGEST = 128 << 30
_MOST_FILES = 2_000_000  # in one layer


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
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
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


def _decoder(file: io.BufferedReader) -> Readable | None:
    """By content, since media types and file names are often wrong."""
    start = file.peek(10)[:10]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.BZ2File(file)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # a frame, or one to be skipped
        return zstd.ZstdFile(file, options=_ZSTD_WINDOW)
    return None


def unpack(staging: StagingArea, archive: str, digest: str, most: int) -> None:
    """Keep the archive's files as the layer `digest`, if that is the hash of its plain bytes.

    The decoders run here, since the process that writes the files has only the standard library.
    """
    draft = staging.draft()
    os.mkdir(f"{draft}/tree")
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(_send_expanded, archive, most, ours)
        try:
            privileged.call(extract_oci_layer, f"{draft}/tree", most, _MOST_FILES, descriptors=[theirs.fileno()])
        finally:
            theirs.shutdown(socket.SHUT_RDWR)
            found = sending.result()  # If this fails, it is why the other side found the archive cut off.
    if found != digest:
        raise mismatch(digest)
    os.rename(draft, layer_folder(digest))


def _send_expanded(archive: str, most: int, line: socket.socket) -> str | None:
    """Returns the digest of the plain bytes, unless the other side gave up."""
    try:
        with open(archive, "rb") as packed, Expanded(packed, most) as plain:
            while piece := plain.read():
                line.sendall(piece, socket.MSG_NOSIGNAL)
            return plain.finish()
    except ConnectionError:
        return None
    finally:
        line.shutdown(socket.SHUT_WR)
