"""The granted folders, and reaching a path within them as a WASI program would."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator

from kidglove.core import protocol
from kidglove.core.linux import mounts
from kidglove.core.linux.syscall import syscall, words
from kidglove.policy.paths import is_within
from kidglove.record import Record

_RESOLVE_NO_MAGIC_LINKS = 0x02
_RESOLVE_BENEATH = 0x08
_FOLDER = os.O_PATH | os.O_DIRECTORY
_NEW_FILE_MODE = 0o666
_CHUNK = 1 << 18


class Folder(Record):
    path: str
    handle: int
    writable: bool


class Folders:
    """Each is opened once, before any command can have changed where its path leads."""

    def __init__(self, granted: tuple[tuple[str, bool], ...], links: tuple[tuple[str, str], ...]) -> None:
        self.all = [Folder(path, mounts.open_exact(path), writable) for path, writable in granted]
        for name, target in links:
            try:
                self.all.append(self.folder_at(target)._replace(path=name))
            except OSError:
                continue  # A name for something that is no folder adds nothing.

    def folder_at(self, path: str) -> Folder:
        return Folder(path, self.open(os.fsencode(path), _FOLDER), self._holder(path)[0].writable)

    def open(self, path: bytes, flags: int) -> int:
        folder, rest = self._holder(os.fsdecode(path))
        if flags & (os.O_WRONLY | os.O_CREAT) and not folder.writable:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        mode = _NEW_FILE_MODE if flags & os.O_CREAT else 0
        how = words(flags | os.O_CLOEXEC, mode, _RESOLVE_BENEATH | _RESOLVE_NO_MAGIC_LINKS)
        try:
            return syscall("openat2", folder.handle, os.fsencode(rest or "."), how, len(how))
        except OSError as error:
            code = errno.EACCES if error.errno == errno.EXDEV else error.errno or 0  # EXDEV: it leads out
            raise OSError(code, os.strerror(code)) from None

    def transfer(self, path: bytes, *, is_writing: bool) -> None:
        """Serve `read_file` or `write_file`, with the request's stream as descriptors 0 and 1."""
        with open(1, "wb", buffering=0, closefd=False) as replies:
            try:
                with open(self._open_regular(path, is_writing), "wb" if is_writing else "rb") as file:
                    while not is_writing and (data := file.read(_CHUNK)):
                        replies.write(protocol.frame(protocol.STDOUT, data))
                    if is_writing:
                        replies.write(protocol.frame(protocol.STARTED))
                        file.writelines(_input())
                replies.write(protocol.frame(protocol.DONE))
            except OSError as error:
                replies.write(protocol.frame(protocol.FAILED, bytes([min(error.errno or 0, 255)])))

    def _open_regular(self, path: bytes, is_writing: bool) -> int:
        # A FIFO or a device could keep the caller waiting for ever.
        flags = os.O_NONBLOCK | os.O_NOCTTY | (os.O_WRONLY | os.O_CREAT | os.O_TRUNC if is_writing else os.O_RDONLY)
        try:
            descriptor = self.open(path, flags)
        except OSError as error:
            if not (is_writing and error.errno == errno.ENOENT):
                raise OSError(errno.EINVAL if error.errno == errno.ENXIO else error.errno, error.strerror) from None
            self._make_folders(os.path.dirname(path) or b".")
            descriptor = self.open(path, flags)
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
        return descriptor

    def _make_folders(self, path: bytes) -> None:
        folder, rest = self._holder(os.fsdecode(path))
        if not folder.writable:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        made = folder.path
        for name in filter(None, rest.split("/")):
            parent = self.open(os.fsencode(made), _FOLDER)
            try:
                os.mkdir(name, dir_fd=parent)
            except FileExistsError:
                pass
            finally:
                os.close(parent)
            made += f"/{name}"

    def _holder(self, path: str) -> tuple[Folder, str]:
        """The innermost folder that the path begins with, and the rest. `..` is left for the kernel to judge."""
        whole = os.path.join(os.getcwd(), path) if path and not path.startswith("/") else path
        holding = [folder for folder in self.all if is_within(whole, folder.path)]
        if not holding:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        folder = max(holding, key=lambda folder: len(folder.path))
        return folder, whole[len(folder.path) :].lstrip("/")


def _input() -> Iterator[bytes]:
    decoder = protocol.Decoder()
    while data := os.read(0, _CHUNK):
        for kind, payload in decoder.feed(data):
            if kind == protocol.END:
                return
            yield payload
    raise OSError(errno.EPIPE, "the client hung up")
