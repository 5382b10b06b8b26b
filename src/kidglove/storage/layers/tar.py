"""Tar headers, read and written as a stream.

`tarfile` decodes each block. Its reader is not used: it takes a cut-off header for the end, and reads extended
headers of any size into memory.
"""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator
from typing import IO, Protocol
from urllib.parse import quote, unquote_to_bytes

from kidglove.errors import KidgloveError
from kidglove.record import Record

BLOCK = 512
END = bytes(2 * BLOCK)
LONGEST_HEADER = 1 << 20
MOST_EXTENTS = 1 << 20
_MOST_HEADERS = 8  # before one member
_LARGEST_NUMBER = 2**63 - 1
_ATTRIBUTE = b"SCHILY.xattr."
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_TIME = re.compile(rb"(-?)(\d{1,19})(?:\.(\d{0,9})\d*)?")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Member(Record):
    path: str
    kind: bytes  # one of tarfile's types
    mode: int
    owner: tuple[int, int]
    modified: int  # nanoseconds
    attributes: dict[str, bytes]
    target: str = ""
    device: tuple[int, int] = (0, 0)
    size: int = 0
    extents: tuple[tuple[int, int], ...] = ()  # where in the file the data that follows belongs


def malformed(how: str) -> KidgloveError:
    return KidgloveError(f"the archive {how}: make or fetch it again")


class Reader:
    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._offset = 0

    def read(self, size: int, *, may_end: bool = False) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._stream.read(size - len(data))):
                if may_end and not data:
                    break
                raise malformed("is cut off")
            data += piece
        self._offset += len(data)
        return bytes(data)

    def skip(self, member: Member, file: IO[bytes]) -> None:
        """Pass over a member's data without reading it. `file` is this reader's stream."""
        size = sum(length for _, length in member.extents)
        if file.tell() + size > os.fstat(file.fileno()).st_size:
            raise malformed("is cut off")
        file.seek(size, os.SEEK_CUR)
        self._offset += size

    def members(self) -> Iterator[Member]:
        """The caller reads all of each member's extents before it asks for the next."""
        while found := self._header():
            try:
                member = self._member(*found)
            except (ValueError, KeyError):
                raise malformed("has a header that makes no sense") from None
            yield member

    def _header(self) -> tuple[tarfile.TarInfo, dict[bytes, bytes]] | None:
        extras: dict[bytes, bytes] = {}
        for _ in range(_MOST_HEADERS):
            # Some image builders write neither the last padding nor the end marker.
            self.read(-self._offset % BLOCK, may_end=True)
            block = self.read(BLOCK, may_end=True)
            if not block.strip(b"\0") and not extras:
                return None
            try:
                info = tarfile.TarInfo.frombuf(block, "latin-1", "strict")
            except tarfile.HeaderError:
                raise malformed("is damaged, or is not a tar file") from None
            if info.type not in (tarfile.XHDTYPE, tarfile.XGLTYPE, *_LONG_NAMES):
                return info, extras
            if not 0 <= info.size <= LONGEST_HEADER:
                raise malformed("has a header of more than 1 MiB")
            body = self.read(info.size)
            if info.type in _LONG_NAMES:
                extras[_LONG_NAMES[info.type]] = body.rstrip(b"\0")
            elif info.type == tarfile.XHDTYPE:
                extras.update(_records(body))
        raise malformed("has too many headers in a row")

    def _member(self, info: tarfile.TarInfo, extras: dict[bytes, bytes]) -> Member:
        sparse = any(key.startswith(b"GNU.sparse.") for key in extras)
        if info.type == tarfile.GNUTYPE_SPARSE or (sparse and extras.get(b"GNU.sparse.major") != b"1"):
            raise KidgloveError("the archive has sparse files in an old form: make it with `tar --format=posix`")
        kind = tarfile.REGTYPE if info.isreg() else info.type
        if kind not in tarfile.SUPPORTED_TYPES:
            raise ValueError
        size = int(extras.get(b"size", info.size)) if kind == tarfile.REGTYPE else 0
        if not 0 <= size <= _LARGEST_NUMBER:
            raise malformed("has a member of an impossible size")
        extents: tuple[tuple[int, int], ...] = ((0, size),)
        if sparse:
            stored, size = size, _number(extras[b"GNU.sparse.realsize"])
            extents = self._extents(stored, size)
        return Member(
            os.fsdecode(extras.get(b"GNU.sparse.name") or extras.get(b"path") or info.name.encode("latin-1")),
            kind,
            info.mode & 0o7777,
            (_number(extras.get(b"uid", info.uid), 2**32 - 2), _number(extras.get(b"gid", info.gid), 2**32 - 2)),
            _nanoseconds(extras.get(b"mtime", b"%d" % info.mtime)),
            {
                os.fsdecode(unquote_to_bytes(key.removeprefix(_ATTRIBUTE))): value
                for key, value in extras.items()
                if key.startswith(_ATTRIBUTE)
            },
            os.fsdecode(extras.get(b"linkpath") or info.linkname.encode("latin-1")),
            (info.devmajor, info.devminor),
            size,
            extents,
        )

    def _extents(self, stored: int, size: int) -> tuple[tuple[int, int], ...]:
        """The data opens with a count and that many offsets and lengths, each on a line."""
        start, rest = self._offset, b""
        numbers: list[int] = []
        while not numbers or len(numbers) <= 2 * numbers[0]:
            *lines, rest = (rest + self.read(BLOCK)).split(b"\n")
            numbers += map(_number, lines)
            if not lines or numbers[0] > MOST_EXTENTS:
                raise ValueError
        extents = tuple(zip(numbers[1::2], numbers[2::2], strict=True))
        end = 0
        for offset, length in extents:
            if offset < end or (end := offset + length) > size:
                raise ValueError
        if self._offset - start + sum(numbers[2::2]) != stored:
            raise ValueError
        return extents


def _records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is "LENGTH KEY=VALUE" and a newline."""
    start = 0
    while start < len(body):
        digits = body[start : start + 9].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, equals, value = body[start + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(body) or not value.endswith(b"\n"):
            raise malformed("has a header that makes no sense")
        yield key, value[:-1]
        start = end


def _number(given: bytes | int, largest: int = _LARGEST_NUMBER) -> int:
    if not 0 <= (number := int(given)) <= largest:
        raise ValueError
    return number


def _nanoseconds(text: bytes) -> int:
    if not (match := _TIME.fullmatch(text)):
        raise ValueError
    magnitude = _number(match[2], _LARGEST_NUMBER - 1) * 10**9 + int((match[3] or b"").ljust(9, b"0"))
    return -magnitude if match[1] else magnitude


def header(member: Member) -> bytes:
    """All that precedes a member's data, in the POSIX form. `padding` follows the data."""
    stored, layout = sum(length for _, length in member.extents), b""
    records = {
        "path": _as_utf8(member.path),
        "mtime": "-" * (member.modified < 0) + "{}.{:09}".format(*divmod(abs(member.modified), 10**9)),
    }
    if stored != member.size:
        layout = b"%d\n" % len(member.extents) + b"".join(b"%d\n%d\n" % extent for extent in member.extents)
        layout += padding(len(layout))
        records |= {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": str(member.size)}
    for name, value in member.attributes.items():
        records[_ATTRIBUTE.decode() + quote(os.fsencode(name))] = value.decode(errors="surrogateescape")
    info = tarfile.TarInfo("-")
    info.type, info.mode, info.linkname = member.kind, member.mode, _as_utf8(member.target)
    info.size = len(layout) + stored
    (info.uid, info.gid), info.pax_headers = member.owner, records
    blocks = info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    if len(blocks) > LONGEST_HEADER + 2 * BLOCK or len(member.extents) > MOST_EXTENTS:
        raise KidgloveError("a file has too long a path, or too many attributes or holes, for an archive: remove it")
    return blocks + layout


def _as_utf8(path: str) -> str:
    """Text whose UTF-8 is the path's bytes on disk, whatever the locale."""
    return os.fsencode(path).decode(errors="surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)
