"""Learning from the kernel which paths of a writable layer to look at, so that a step need not look at them all.

It is only ever a short cut. It answers when plain files were made or written and nothing else happened. After a
removal, a rename, a link or a new folder, a file may have been written under a name that is not watched.
"""

from __future__ import annotations

import os
import re
import stat
import weakref
from collections.abc import Sequence

from kidglove.linux import inotify, mounts

_FIRST_KERNEL = (6, 6)  # Before Linux 6.5, a write through an overlay was not reported in its upper layer.
_MOST_FOLDERS = 4096  # Watches come from an allowance that all of the user's programs share.
_RESHAPED = inotify.MOVED_AWAY | inotify.MOVED_HERE | inotify.DELETED
_EVENTS = _RESHAPED | inotify.CREATED | inotify.MODIFIED | inotify.WRITTEN | inotify.STATUS_CHANGED
_LOST = inotify.OVERFLOWED | inotify.UNWATCHED


def is_supported() -> bool:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= _FIRST_KERNEL


class Watch:
    """Paths start with ".", which is `top`. Making one raises OSError if the user may have no more."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._instance = inotify.create()
        self.close = weakref.finalize(self, os.close, self._instance)
        self._folders: dict[int, str] = {}

    def cover(self, folders: Sequence[str]) -> bool:
        """Each comes after the one that it is in. True if all were watched already, so that nothing has been missed."""
        watched = set(self._folders.values())
        new = [folder for folder in folders if folder not in watched]
        try:
            for folder in new if len(folders) <= _MOST_FOLDERS else ():
                handle = mounts.open_beneath(self._top, folder)
                try:
                    self._folders[inotify.watch(self._instance, f"/proc/self/fd/{handle}/.", _EVENTS)] = folder
                finally:
                    os.close(handle)
        except OSError:
            pass  # It has gone, is closed to us, or is one too many.
        return not new

    def touched(self) -> set[str] | None:
        """The paths with an event since the last call, or None if others may have changed too."""
        events = inotify.read(self._instance)
        if any(mask & _LOST or (mask & inotify.IS_FOLDER and mask & _RESHAPED) for _, mask, _ in events):
            self._folders.clear()  # A watch stays with its folder, which may have another name now.
        paths, files = set(), set()
        for watch, mask, name in events:
            if watch not in self._folders or mask & _RESHAPED or (mask & inotify.IS_FOLDER and mask & inotify.CREATED):
                return None
            paths.add(path := f"{self._folders[watch]}/{name}" if name else self._folders[watch])
            if not mask & inotify.IS_FOLDER:
                files.add(path)
        return paths if all(map(self._has_one_name, files)) else None

    def _has_one_name(self, path: str) -> bool:
        try:
            handle = mounts.open_beneath(self._top, path)
        except OSError:
            return False
        try:
            status = os.fstat(handle)
        finally:
            os.close(handle)
        return stat.S_ISREG(status.st_mode) and status.st_nlink == 1
