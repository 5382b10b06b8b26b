"""Reporting changes in a folder until the owner hangs up. An action of `entries.py`."""

from __future__ import annotations

import errno
import os
import select

from kidglove.core import protocol
from kidglove.core.linux import inotify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.guest.entries import Reporter

_MODIFIED = 0x2
_ATTRIBUTES_CHANGED = 0x4
CHANGES = {
    inotify.CREATED: b"create",
    inotify.MOVED_HERE: b"create",
    _MODIFIED: b"write",
    inotify.DELETED: b"remove",
    inotify.MOVED_AWAY: b"rename",
    _ATTRIBUTES_CHANGED: b"chmod",
}


def watch(request: dict[str, Any], reporter: Reporter) -> None:
    instance = inotify.create()
    folders: dict[int, bytes] = {}

    def add(folder: bytes) -> None:
        folders[inotify.watch(instance, os.fsdecode(folder + b"/."), sum(CHANGES))] = folder

    def add_tree(top: bytes, *, is_new: bool) -> None:
        """A new folder may have been filled before its watch was in place."""
        pending = [top]
        while pending:
            try:
                add(folder := pending.pop())
                for entry in list(os.scandir(folder)):
                    if is_new:
                        reporter.report(entry.path, b"create")
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue

    add(request["path"])
    if request["recursive"]:
        add_tree(request["path"], is_new=False)
    reporter.send(protocol.STARTED)
    while 0 not in select.select([0, instance], [], [])[0]:
        for number, mask, name in inotify.read(instance):
            if mask & inotify.OVERFLOWED:
                raise OSError(errno.EOVERFLOW, "changes came faster than they were read")
            if mask & inotify.UNWATCHED:
                folders.pop(number, None)
            elif name and number in folders and (change := CHANGES.get(mask & ~inotify.IS_FOLDER)):
                path = os.path.join(folders[number], os.fsencode(name))
                reporter.report(path, change)
                if change == b"create" and mask & inotify.IS_FOLDER and request["recursive"]:
                    add_tree(path, is_new=True)
        reporter.flush()
