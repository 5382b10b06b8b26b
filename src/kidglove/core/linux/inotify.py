"""Being told of changes in folders."""

import errno
import os
import sys

from kidglove.core.linux.syscall import checked, libc

MODIFIED = 0x2
STATUS_CHANGED = 0x4
WRITTEN = 0x8
MOVED_AWAY = 0x40
MOVED_HERE = 0x80
CREATED = 0x100
DELETED = 0x200
MOVED_ITSELF = 0x800
OVERFLOWED = 0x4000
UNWATCHED = 0x8000
IS_FOLDER = 0x40000000

_ONLY_FOLDER = 0x1000000
_DONT_FOLLOW = 0x2000000
_ADD_TO_MASK = 0x20000000


def create() -> int:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "inotify needs Linux")
    return checked("inotify_init1", libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def watch(instance: int, folder: str, events: int) -> int:
    mask = events | _ONLY_FOLDER | _DONT_FOLLOW | _ADD_TO_MASK
    return checked("inotify_add_watch", libc.inotify_add_watch(instance, os.fsencode(folder), mask))


def read(instance: int) -> list[tuple[int, int, str]]:
    """Every waiting event, as (watch, mask, name)."""
    events = []
    # A reader slower than the writers must still get a turn. This is more than the kernel's default queue.
    for _ in range(64):
        try:
            data = os.read(instance, 1 << 16)
        except BlockingIOError:
            break
        fields = memoryview(data).cast("i")
        at = 0
        while at < len(fields):
            start, length = (at + 4) * 4, fields[at + 3]
            events.append((fields[at], fields[at + 1], os.fsdecode(data[start : start + length].rstrip(b"\0"))))
            at += 4 + length // 4
    return events
