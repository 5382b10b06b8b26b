"""Learning from the kernel which paths of a writable layer to look at, so that a step need not look at them all.

It is only ever a short cut, and has no answer once a folder has been made, moved or removed. A file can be written
under a name that is gone by the end of the step, so an event counts for every name that its file has had.
"""

import os
import re
import weakref
from collections.abc import Sequence
from contextlib import suppress

from kidglove.core.linux import fanotify, inotify, mounts

_FIRST_KERNEL = (6, 6)  # Before Linux 6.5, a write through an overlay was not reported in its upper layer.
_MOST_FOLDERS = 4096  # Watches come from an allowance that all of the user's programs share.
_MOST_EVENTS = 100_000  # after which the names of files that have gone are forgotten
_RESHAPED = inotify.MOVED_AWAY | inotify.MOVED_HERE | inotify.DELETED
_EVENTS = _RESHAPED | inotify.CREATED | inotify.MODIFIED | inotify.WRITTEN | inotify.STATUS_CHANGED


def is_supported() -> bool:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= _FIRST_KERNEL


class Watch:
    """Paths start with ".", which is `top`. Making one raises OSError if the user may have no more."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._instance = fanotify.create()
        self.close = weakref.finalize(self, os.close, self._instance)
        self._folders: dict[bytes, str] = {}  # by identity, as are the next two
        self._listed: set[bytes] = set()
        self._names: dict[bytes, set[tuple[bytes, str]]] = {}  # of each file: a folder, and the name in it
        self._events = 0

    def protect(self, folders: Sequence[str]) -> bool:
        """Each comes after the one that it is in. True if all were watched already, so that nothing has been missed."""
        watched = set(self._folders.values())
        new = [folder for folder in folders if folder not in watched]
        with suppress(OSError):  # It has gone, is closed to us, or is one too many.
            for folder in new if len(folders) <= _MOST_FOLDERS else ():
                handle = mounts.open_beneath(self._top, folder)
                try:
                    self._folders[self._add(handle)] = folder
                finally:
                    os.close(handle)
        return not new

    def _add(self, handle: int) -> bytes:
        folder = fanotify.identity(handle, ".")
        if folder not in self._listed:
            fanotify.watch(self._instance, handle, _EVENTS)
            for name in os.listdir(f"/proc/self/fd/{handle}"):
                with suppress(FileNotFoundError):
                    self._names.setdefault(fanotify.identity(handle, name), set()).add((folder, name))
            self._listed.add(folder)
        return folder

    def touched(self) -> set[str] | None:
        """The paths that may have changed since the last call, or None if any may have."""
        events = fanotify.read(self._instance)
        self._events += len(events)
        if self._events > _MOST_EVENTS or any(each.mask & inotify.OVERFLOWED for each in events):
            self._folders, self._listed, self._names, self._events = {}, set(), {}, 0
            return None
        places, files, is_known = set(), set(), True
        for mask, folder, name, file in events:
            if not mask & inotify.IS_FOLDER:
                self._names.setdefault(file, set()).add((folder, name))
                files.add(file)
            elif mask & _RESHAPED:
                self._folders.clear()  # A watch stays with its folder, which may have another name now.
            places.add((folder, name))
            is_known &= folder in self._folders and (name == "." if mask & inotify.IS_FOLDER else bool(file))
        if not is_known:
            return None
        places.update(*(self._names[file] for file in files))
        return {f"{self._folders[at]}/{name}".removesuffix("/.") for at, name in places if at in self._folders}
