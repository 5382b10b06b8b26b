"""Opening a path without following links."""

import os

from kidglove.core.linux.syscall import syscall, words

_AT_FDCWD = -100
_RESOLVE_NO_SYMLINKS = 0x4
_RESOLVE_BENEATH = 0x8
_HANDLE = getattr(os, "O_PATH", 0) | os.O_CLOEXEC  # macOS lacks it, and must be able to import this


def open_exact(path: str) -> int:
    """A handle on an absolute path. Fails if any part of it is a symbolic link."""
    return syscall("openat2", _AT_FDCWD, os.fsencode(path), words(_HANDLE, 0, _RESOLVE_NO_SYMLINKS), 24)


def open_beneath(folder: int, path: str) -> int:
    """A handle on a path below `folder`. A final symbolic link is itself opened; any other fails."""
    how = words(_HANDLE | os.O_NOFOLLOW, 0, _RESOLVE_NO_SYMLINKS | _RESOLVE_BENEATH)
    return syscall("openat2", folder, os.fsencode(path or "."), how, 24)
