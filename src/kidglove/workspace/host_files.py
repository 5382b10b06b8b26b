"""Touching the host's files while a sandbox may be rearranging them: no link is ever followed."""

from __future__ import annotations

import errno
import os
import stat

from kidglove.host.untrusted_paths import read_regular

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

SET_ASIDE = ".quarantined"
_HAS_HANDLES = hasattr(os, "O_PATH")  # macOS has none, and says ELOOP of a link
_FOLDER = (os.O_PATH if _HAS_HANDLES else os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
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


def set_aside(path: str, *, replacement: bytes | None = None) -> str | None:
    """Rename it, in its own folder, to a name that nothing acts on. Return the new path."""

    def rename(parent: int, name: str) -> str:
        new_name = name[:200] + SET_ASIDE
        if os.access(new_name, os.F_OK, dir_fd=parent, follow_symlinks=False):
            new_name = f"{name[:200]}.{os.urandom(4).hex()}{SET_ASIDE}"
        mode = stat.S_IMODE(os.fstat(parent).st_mode)
        if not mode & stat.S_IWUSR:
            os.chmod(f"/proc/self/fd/{parent}" if _HAS_HANDLES else parent, mode | stat.S_IWUSR)
        os.rename(name, new_name, src_dir_fd=parent, dst_dir_fd=parent)
        if replacement is not None:
            old = os.lstat(new_name, dir_fd=parent)
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent), "wb") as file:
                file.write(replacement)
                if os.geteuid() == 0:
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
        return os.path.join(os.path.dirname(path), new_name)

    return _in_parent(path, rename)
