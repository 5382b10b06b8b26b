"""Mounting by file descriptor, so that no path is resolved twice."""

import ctypes
import os

from kidglove.core.linux.syscall import syscall, words

READ_ONLY = 0x1
NO_SETUID = 0x2
NO_DEVICES = 0x4
NO_EXEC = 0x8
_IDMAP = 0x100000

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 0x1
_MOVE_MOUNT_BOTH_BY_FD = 0x4 | 0x40
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_FS_CLOEXEC = 0x1
_MS_INERT = 0x2 | 0x4  # nosuid, nodev
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_MS_SLAVE = 0x80000
_MS_SHARED = 0x100000
_MNT_DETACH = 0x2
_RESOLVE_NO_SYMLINKS = 0x4
_RESOLVE_BENEATH = 0x8
_STATX_ATTR_MOUNT_ROOT = 0x2000
_Status = ctypes.c_char * 256

_HANDLE = getattr(os, "O_PATH", 0) | os.O_CLOEXEC  # macOS lacks it, and must be able to import this


def open_exact(path: str) -> int:
    """A handle on an absolute path. Fails if any part of it is a symbolic link."""
    return syscall("openat2", _AT_FDCWD, os.fsencode(path), words(_HANDLE, 0, _RESOLVE_NO_SYMLINKS), 24)


def open_beneath(folder: int, path: str) -> int:
    """A handle on a path below `folder`. A final symbolic link is itself opened; any other fails."""
    how = words(_HANDLE | os.O_NOFOLLOW, 0, _RESOLVE_NO_SYMLINKS | _RESOLVE_BENEATH)
    return syscall("openat2", folder, os.fsencode(path or "."), how, 24)


def clone(handle: int, name: str = "") -> int:
    """A detached copy of the tree at `handle`, or of its entry `name`, with the mounts beneath it."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE | _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW
    return syscall("open_tree", handle, os.fsencode(name), flags)


def create(filesystem: str, attributes: int, **options: object) -> int:
    """A detached, new filesystem."""
    context = syscall("fsopen", filesystem.encode(), _FS_CLOEXEC)
    try:
        for key, value in options.items():
            syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), str(value).encode())
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE)
        return syscall("fsmount", context, _FS_CLOEXEC, attributes)
    finally:
        os.close(context)


def overlay(lowers: list[int], top: int, target: int) -> None:
    """`top` holds `upper` and `work`. The newer calls take only 256 bytes of layers before Linux 6.8."""
    layers = ":".join(f"/proc/self/fd/{lower}" for lower in lowers)
    upper = f"upperdir=/proc/self/fd/{top}/upper,workdir=/proc/self/fd/{top}/work"
    # `volatile`: unmounting would otherwise wait until the host's whole filesystem is written out.
    options = f"lowerdir={layers},{upper},userxattr,volatile,index=off,metacopy=off"
    syscall("mount", b"overlay", f"/proc/self/fd/{target}".encode(), b"overlay", _MS_INERT, options.encode())


def restrict(tree: int, attributes: int, *, recursive: bool = True, owners: int | None = None) -> None:
    """Set attributes. With `owners`, a user namespace, file owners are translated through its map."""
    attributes |= 0 if owners is None else _IDMAP
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", tree, b"", flags, words(attributes, 0, _MS_PRIVATE, owners or 0), 32)


def share(tree: int) -> None:
    """What is later mounted in this tree also appears in its followers."""
    syscall("mount_setattr", tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, words(0, 0, _MS_SHARED, 0), 32)


def follow(copy: int) -> None:
    syscall("mount_setattr", copy, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, words(0, 0, _MS_SLAVE, 0), 32)


def drop_top_of_root() -> None:
    syscall("umount2", b"/", _MNT_DETACH)


def make_writable(tree: int) -> None:
    syscall("mount_setattr", tree, b"", _AT_EMPTY_PATH, words(0, READ_ONLY, 0, 0), 32)


def attach(tree: int, target: int) -> None:
    syscall("move_mount", tree, b"", target, b"", _MOVE_MOUNT_BOTH_BY_FD)


def is_mount_root(handle: int) -> bool:
    status = _Status()
    syscall("statx", handle, b"", _AT_EMPTY_PATH, 0, status)
    return bool(int.from_bytes(status.raw[8:16], "little") & _STATX_ATTR_MOUNT_ROOT)


def stop_propagation() -> None:
    """Keep mounts made in this namespace from reaching the host, and the host's from arriving."""
    syscall("mount", 0, b"/", 0, _MS_REC | _MS_PRIVATE)


def switch_root(root: int) -> None:
    """Make `root` the namespace's root and drop the old one with all that is mounted on it."""
    os.fchdir(root)
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")
