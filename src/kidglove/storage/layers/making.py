"""Making one entry of a layer, in a folder that nobody else can change."""

from __future__ import annotations

import errno
import os
import stat

from kidglove.storage.layers.walk import OPAQUE, ORIGIN


def create_file(folder: int, name: str) -> int:
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)


def write_at(file: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], offset + done)


def make_whiteout(folder: int, name: str) -> None:
    os.mknod(name, stat.S_IFCHR, 0, dir_fd=folder)
    # Overlayfs lists the whiteouts of a folder that exists in one layer only, unless that folder has an origin.
    give_origin(folder)


def give_origin(opened: int) -> None:
    """An empty one means "unknown", and points nowhere."""
    os.setxattr(opened, ORIGIN, b"")


def make_opaque(folder: int) -> None:
    os.setxattr(folder, OPAQUE, b"y")


def describe(opened: int, owner: tuple[int, int], mode: int, attributes: dict[str, bytes]) -> None:
    """For a file or folder. The owner comes first, because changing it clears setuid bits."""
    for name, value in attributes.items():
        os.setxattr(opened, name, value)
    _give(owner, opened)
    os.chmod(opened, stat.S_IMODE(mode))


def describe_special(folder: int, name: str, owner: tuple[int, int], mode: int, times: tuple[int, int]) -> None:
    """For a symlink, FIFO or socket, none of which can be opened."""
    _give(owner, name, folder)
    if not stat.S_ISLNK(mode):
        os.chmod(name, stat.S_IMODE(mode), dir_fd=folder)
    os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)


def copy_owner(model: str, folder: str) -> None:
    status = os.stat(model)
    _give((status.st_uid, status.st_gid), folder)


def _give(owner: tuple[int, int], what: int | str, folder: int | None = None) -> None:
    if os.geteuid() != 0:
        return
    try:
        os.chown(what, *owner, dir_fd=folder, follow_symlinks=folder is None)
    except OSError as error:
        if error.errno != errno.EINVAL:  # An id that this user was not lent: the file stays the user's own.
            raise
