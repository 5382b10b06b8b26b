"""A folder's contents by relative path. Every step is taken by descriptor, and no link is followed."""

from __future__ import annotations

import errno
import os
import stat
from _blake2 import blake2b  # as in hashlib, which first loads OpenSSL
from collections.abc import Iterator
from typing import BinaryIO

from kidglove.host.nodes import OPAQUE, attributes_of
from kidglove.workspace.host_files import descend, open_folder

_BLOCK = 1 << 16


class Tree:
    def __init__(self, top: str) -> None:
        self._top = open_folder(top)
        self._folder, self._handle = "", os.dup(self._top)
        self.status = os.fstat(self._top)

    def __enter__(self) -> Tree:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._handle)
        os.close(self._top)

    def at(self, path: str) -> tuple[int, str]:
        """The folder that holds the path, and its name there. The descriptor lasts until the next call."""
        folder, _, name = path.rpartition("/")
        if folder != self._folder:
            is_below = folder.startswith(f"{self._folder}/")
            start, rest = (self._handle, folder[len(self._folder) :]) if is_below else (self._top, folder)
            handle = descend(os.dup(start), rest)
            os.close(self._handle)
            self._folder, self._handle = folder, handle
        return self._handle, name or "."

    def look(self, path: str) -> os.stat_result | None:
        """None if it is not there, or not without a link."""
        try:
            parent, name = self.at(path)
            return os.lstat(name, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, path: str) -> list[str]:
        folder = self.open_folder(path)
        try:
            return os.listdir(folder)
        finally:
            os.close(folder)

    def open_folder(self, path: str) -> int:
        return self._open(path, os.O_RDONLY | os.O_DIRECTORY)

    def is_opaque(self, path: str) -> bool:
        return self.attributes(path).get(OPAQUE) == b"y"

    def attributes(self, path: str) -> dict[str, bytes]:
        parent, name = self.at(path)
        return attributes_of(f"/proc/self/fd/{parent}/{name}")

    def target(self, path: str) -> str:
        parent, name = self.at(path)
        return os.readlink(name, dir_fd=parent)

    def open(self, path: str) -> BinaryIO:
        """Only a regular file: opening a FIFO or a device would act on it."""
        handle = self._open(path, os.O_PATH)
        try:
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise OSError(errno.EAGAIN, "it stopped being a file while it was read", path)
            return open(f"/proc/self/fd/{handle}", "rb")
        finally:
            os.close(handle)

    def read(self, path: str, most: int) -> bytes:
        with self.open(path) as file:
            return file.read(most)

    def content(self, path: str, status: os.stat_result) -> str:
        """A file's digest or a link's target."""
        if stat.S_ISREG(status.st_mode):
            with self.open(path) as file:
                return digest(file.fileno())
        return self.target(path) if stat.S_ISLNK(status.st_mode) else ""

    def chmod(self, path: str, mode: int) -> None:
        handle = self._open(path, os.O_PATH)
        try:
            if not stat.S_ISLNK(os.fstat(handle).st_mode):
                os.chmod(f"/proc/self/fd/{handle}", mode)
        finally:
            os.close(handle)

    def _open(self, path: str, flags: int) -> int:
        parent, name = self.at(path)
        return os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)


def digest(source: int) -> str:
    """Blocks of zeros are skipped, so a sparse file costs what it holds, however long it claims to be."""
    size = os.fstat(source).st_size
    hashed = blake2b(b"%d" % size, digest_size=20)
    for offset, block in _blocks(source, size):
        hashed.update(b":%d:" % offset + block)
    return hashed.hexdigest()


def _blocks(source: int, size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(source, offset, os.SEEK_DATA) // _BLOCK * _BLOCK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        block = os.pread(source, _BLOCK, offset)
        if block != bytes(len(block)):
            yield offset, block
        offset += _BLOCK


def is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def folders_above(path: str) -> Iterator[str]:
    """Nearest first, without the top."""
    while path := parent_of(path):
        yield path
