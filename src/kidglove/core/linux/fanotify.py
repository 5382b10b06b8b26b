"""Being told of changes in folders, and to which file each was made, which inotify does not say. It needs no rights.

A file's identity is its handle: the same under all of its names, and not used again once it has gone.
"""

from __future__ import annotations

import ctypes
import os
import struct
from typing import NamedTuple

from kidglove.core.linux.syscall import checked, libc

_CLOSED_ON_EXEC, _WITHOUT_WAITS, _WITH_IDENTITIES = 0x1, 0x2, 0x1E00
_ADD = 0x1
_ON_CHILDREN, _ON_FOLDERS = 0x8000000, 0x40000000
_ONLY_TO_COMPARE = 0x200  # AT_HANDLE_FID
_LONGEST_HANDLE = 128
_FILE, _FOLDER_AND_NAME = 1, 2
_EVENT = struct.Struct("IxxHQ")  # length, where the records start, mask
_RECORD = struct.Struct("BxH8xI")  # kind, length, the size of the handle, which follows with its type of four bytes


class Event(NamedTuple):
    mask: int  # as for inotify, but several events may be merged into one
    folder: bytes
    name: str  # "." for the folder itself
    file: bytes


def create() -> int:
    return checked("fanotify_init", libc.fanotify_init(_CLOSED_ON_EXEC | _WITHOUT_WAITS | _WITH_IDENTITIES, 0))


def watch(instance: int, folder: int, events: int) -> None:
    mask = ctypes.c_uint64(events | _ON_CHILDREN | _ON_FOLDERS)
    checked("fanotify_mark", libc.fanotify_mark(instance, _ADD, mask, folder, b"."))


def identity(folder: int, name: str) -> bytes:
    """A link is not followed."""
    handle, mount = (ctypes.c_uint * (2 + _LONGEST_HANDLE // 4))(_LONGEST_HANDLE), (ctypes.c_int * 1)()
    checked("name_to_handle_at", libc.name_to_handle_at(folder, os.fsencode(name), handle, mount, _ONLY_TO_COMPARE))
    return bytes(handle)[4 : 8 + handle[0]]


def read(instance: int) -> list[Event]:
    events = []
    # A reader slower than the writers must still get a turn. This is more than the kernel's default queue.
    for _ in range(128):
        try:
            data = os.read(instance, 1 << 16)
        except BlockingIOError:
            break
        start = 0
        while start < len(data):
            length, records, mask = _EVENT.unpack_from(data, start)
            events.append(_event(mask, data[start + records : start + length]))
            start += length
    return events


def _event(mask: int, records: bytes) -> Event:
    folder = name = file = b""
    while records:
        kind, length, size = _RECORD.unpack_from(records)
        end = _RECORD.size + 4 + size
        if kind == _FOLDER_AND_NAME:
            folder, name = records[_RECORD.size : end], records[end:length].partition(b"\0")[0]
        elif kind == _FILE:
            file = records[_RECORD.size : end]
        records = records[length:]
    return Event(mask, folder, os.fsdecode(name), file)
