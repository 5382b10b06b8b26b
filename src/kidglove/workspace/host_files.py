"""Touching the host's files while a sandbox may be rearranging them: no link is ever followed."""

from __future__ import annotations

import errno
import fcntl
import os
import stat

from kidglove.core.posix import signal
from kidglove.host.untrusted_paths import MOST_BYTES_READ, SHORTAGES, read_regular
from kidglove.policy.paths import parents_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_HAS_HANDLES = hasattr(os, "O_PATH")  # macOS has none, and says ELOOP of a link
_FOLDER = (os.O_PATH if _HAS_HANDLES else os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)  # A git pointer can name anything.


def open_folder(path: str) -> int:
    return descend(os.open("/", _FOLDER), path)


def descend(handle: int, path: str) -> int:
    """Closes the handle that it is given."""
    for name in filter(None, path.split("/")):
        parent = handle
        try:
            handle = os.open(name, _FOLDER, dir_fd=parent)
        finally:
            os.close(parent)
    return handle


def _in_parent(path: str, act: Callable[[int, str], T]) -> T | None:
    """None if the path is not there, or not without a link."""
    folder, name = os.path.split(path)
    try:
        parent = open_folder(folder)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in (*_ABSENT, errno.EACCES, errno.ELOOP):
            return None
        raise
    try:
        return act(parent, name)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
    finally:
        os.close(parent)


class Entry:
    def __init__(self, parent: int, name: str) -> None:
        self.status = os.lstat(name, dir_fd=parent)
        # Stays the same when a folder above is renamed, and when the file is replaced by another.
        self.place = (os.fstat(parent).st_ino, name)
        self.inode = (self.status.st_dev, self.status.st_ino)
        self.version = (self.status.st_ino, self.status.st_mtime_ns, self.status.st_size)


def look(path: str) -> Entry | None:
    try:
        return _in_parent(path, Entry)
    except PermissionError:
        return None


def read(path: str) -> bytes | None:
    return _in_parent(path, lambda parent, name: read_regular(name, folder=parent, flags=os.O_NOFOLLOW))


def names_in(path: str) -> list[str]:
    def list_names(parent: int, name: str) -> list[str]:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            return os.listdir(folder)
        finally:
            os.close(folder)

    try:
        return _in_parent(path, list_names) or []
    except PermissionError:
        return []


def links_in(folder: str, depth: int) -> list[str]:
    links = []
    for path in (f"{folder}/{name}" for name in names_in(folder)):
        if os.path.islink(path):
            links.append(path)
        elif depth > 1 and os.path.isdir(path):
            links += links_in(path, depth - 1)
    return links


def open_file(path: str) -> int | None:
    """For reading. None for all but a readable regular file."""

    def open_regular(parent: int, name: str) -> int | None:
        if not stat.S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
            return None
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)

    try:
        return _in_parent(path, open_regular)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return None


def read_whole(path: str, most: int = MOST_BYTES_READ) -> bytes | None:
    """As `read`, but None for a file that is larger than that."""
    descriptor = open_file(path)
    if descriptor is None:
        return None
    with open(descriptor, "rb", buffering=0) as file:
        size = os.fstat(descriptor).st_size
        return file.read(size) or b"" if size <= most else None


def has_writer(descriptor: int) -> bool:
    """Whether any process has the file open for writing, where the filesystem can tell. Linux only."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # The usual signal for a broken lease would kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def is_open(path: str) -> bool:
    """For writing."""
    descriptor = open_file(path)
    if descriptor is None:
        return False
    try:
        return has_writer(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str, *, is_folder: bool = False) -> None:
    _in_parent(path, lambda parent, name: (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent))


def create(path: str) -> bool:
    """An empty file. False if the name is taken."""
    try:
        descriptor = _in_parent(path, lambda parent, name: os.open(name, _NEW, 0o600, dir_fd=parent))
    except FileExistsError:
        return False
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def overwrite(path: str, content: bytes) -> None:
    """In place, with as many bytes as it has."""

    def write(parent: int, name: str) -> None:
        with open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "wb") as file:
            if os.fstat(file.fileno()).st_nlink != 1:
                raise OSError(errno.EMLINK, os.strerror(errno.EMLINK), path)
            file.write(content)

    _in_parent(path, write)


def make_folder(path: str) -> None:
    """With those above it. Like all that is made here, it belongs to the owner of the folder that it is in."""

    def make(parent: int, name: str) -> None:
        os.mkdir(name, dir_fd=parent)
        _give(parent, name, os.fstat(parent))

    for step in () if look(path) else (*reversed(parents_of(path)), path):
        if not os.path.lexists(step):
            _in_parent(step, make)


def replace(
    path: str, content: bytes = b"", *, link: bytes | None = None, is_program: bool = False, keeps_times: bool = False
) -> None:
    """In one step, and with the permissions of the file that was there."""
    folder, name = os.path.split(path)
    make_folder(folder)
    old, parent, draft = look(path), open_folder(folder), f".kidglove-{os.urandom(6).hex()}"
    try:
        if link is not None:
            os.symlink(link, os.fsencode(draft), dir_fd=parent)
        else:
            kept = old.status.st_mode & 0o666 if old and stat.S_ISREG(old.status.st_mode) else None
            with open(os.open(draft, _NEW, 0o666 if kept is None else kept, dir_fd=parent), "wb") as file:
                file.write(content)
                mode = os.fstat(file.fileno()).st_mode & 0o666 if kept is None else kept
                os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2 if is_program else mode)
        if old and keeps_times:
            times = old.status.st_atime_ns, old.status.st_mtime_ns
            os.utime(draft, ns=times, dir_fd=parent, follow_symlinks=False)
        _give(parent, draft, old.status if old else os.fstat(parent))
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        remove(f"{folder}/{draft}")
        raise
    finally:
        os.close(parent)


def _give(parent: int, name: str, like: os.stat_result) -> None:
    if os.geteuid() == 0 and (like.st_uid or like.st_gid):
        os.chown(name, like.st_uid, like.st_gid, dir_fd=parent, follow_symlinks=False)
