"""Git's index file: which paths it lists, and what makes git take one in the working tree for unchanged."""

from __future__ import annotations

import hashlib
import os

LARGEST = 512 << 20
_HEADER, _STATUS = 12, 40
_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40  # in the first byte of an entry's flags
_STAGE = 0x30


class GitIndex:
    """Raises ValueError if the content is not an index. `algorithm` is the repository's."""

    def __init__(self, content: bytes, algorithm: str = "sha1") -> None:
        self._content, self._algorithm = bytearray(content), algorithm
        self._size = hashlib.new(algorithm, usedforsecurity=False).digest_size
        self._flags: dict[str, int] = {}  # where they are, for each path that is not in conflict
        self.paths: set[str] = set()
        version, count = int.from_bytes(content[4:8]), int.from_bytes(content[8:12])
        if content[:4] != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not a git index")
        at, name = _HEADER, b""
        try:
            for _ in range(count):
                flags = at + _STATUS + self._size
                start = flags + (4 if content[flags] & _EXTENDED else 2)
                dropped, start = _varint(content, start) if version == 4 else (len(name), start)
                end = content.index(b"\0", start)
                name = name[: len(name) - dropped] + content[start:end]
                at = end + 1 if version == 4 else at + (end - at + 8 & ~7)
                self.paths.add(path := os.fsdecode(name))
                if not content[flags] & _STAGE:
                    self._flags[path] = flags
        except IndexError:
            raise ValueError("a git index that is cut short") from None

    def blob(self, path: str) -> str | None:
        flags = self._flags.get(path)
        return None if flags is None else self._content[flags - self._size : flags].hex()

    def entries(self) -> dict[str, str | None]:
        return {path: self.blob(path) for path in self.paths}

    def mode(self, path: str) -> int:
        return int.from_bytes(self.status(path)[24:28])

    def status(self, path: str) -> bytes:
        """The times, inode, mode, owner and size that its file had, and whether git is to assume it unchanged."""
        flags = self._flags[path]
        start = flags - self._size - _STATUS
        return bytes([*self._content[start : start + _STATUS], self._content[flags] & _ASSUME_UNCHANGED])

    def with_statuses(self, statuses: dict[str, bytes]) -> bytes:
        for path, status in statuses.items():
            flags = self._flags[path]
            start = flags - self._size - _STATUS
            self._content[start : start + _STATUS] = status[:_STATUS]
            self._content[flags] = self._content[flags] & ~_ASSUME_UNCHANGED | status[_STATUS]
        body = bytes(self._content[: -self._size])
        return body + hashlib.new(self._algorithm, body, usedforsecurity=False).digest()


def status_of(file: os.stat_result, mode: int) -> bytes:
    times = (*divmod(file.st_ctime_ns, 10**9), *divmod(file.st_mtime_ns, 10**9))
    fields = (*times, file.st_dev, file.st_ino, mode, file.st_uid, file.st_gid, file.st_size)
    return b"".join((field & 0xFFFFFFFF).to_bytes(4) for field in fields) + b"\0"


def assumed_unchanged(status: bytes) -> bytes:
    return status[:_STATUS] + bytes([_ASSUME_UNCHANGED])


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = -1
    for end in range(at, at + 4):
        value = (value + 1) << 7 | content[end] & 0x7F
        if not content[end] & 0x80:
            return value, end + 1
    raise ValueError("a git index with an impossible name")


def staged(content: bytes) -> object:
    """What an index holds, for comparing. Git rewrites the rest of it even when it only looks."""
    try:
        index = GitIndex(content)
    except ValueError:
        return content
    return {name: (blob, blob and index.mode(name)) for name, blob in index.entries().items()}
