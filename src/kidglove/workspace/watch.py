"""Keeping the indexes current from the kernel's change events, or by looking again where those are not to be had."""

from __future__ import annotations

import errno
import os

from kidglove.core.linux import inotify
from kidglove.core.linux.stamps import TICK_NS
from kidglove.core.monitor import close_elsewhere

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from kidglove.workspace.file_rules import Rules
    from kidglove.workspace.index import Index

# A key that is known only by its content is still empty when it is created.
_ARRIVALS = inotify.CREATED | inotify.MOVED_HERE | inotify.WRITTEN
_ALL_CHANGES = _ARRIVALS | inotify.DELETED | inotify.MOVED_AWAY
_AT_ONCE = 500
# File times lag the clock: by a tick, or on a filesystem that keeps whole seconds, by up to two of those.
_SECOND_NS = 1_000_000_000


class Watch:
    """Every folder is watched for arrivals, and those with something protected in them for every change."""

    def __init__(self, indexes: list[Index], rules: Rules) -> None:
        self._indexes = indexes
        self._rules = rules
        self._folders: dict[int, tuple[Index, str]] = {}
        self._close_ups: dict[int, str] = {}
        self._sensitive: set[str] = set()
        # A large tree's watches are added bit by bit after the start, which they would otherwise double.
        self._unwatched = [(index, folder) for index in indexes for folder in reversed(index.stamps)]
        self._has_gaps = False
        try:
            self.descriptor = inotify.create()
        except OSError:
            self.descriptor, self._has_gaps, self._unwatched = -1, True, []
        for index in indexes:
            index.before_listing = self._watch_folder
            self._watch_folder(index, ".")
            folder = index.root
            while folder:  # so that a move of any of these wakes the guard
                self._add(folder, inotify.MOVED_ITSELF)
                folder = folder.rpartition("/")[0]
        if len(self._unwatched) <= _AT_ONCE:
            self.extend()

    def close(self) -> None:
        if self.descriptor >= 0:
            close_elsewhere(self.descriptor)
            self.descriptor = -1

    @property
    def is_growing(self) -> bool:
        return bool(self._unwatched)

    @property
    def is_complete(self) -> bool:
        return not self._unwatched and not self._has_gaps

    def extend(self, most: int = _AT_ONCE) -> bool:
        """Watch some more folders. True if it turns out that some changed while they were not watched."""
        for index, folder in self._unwatched[-most:]:
            self._watch_folder(index, folder)
        del self._unwatched[-most:]
        return not self._unwatched and self.look_again()

    def look_again(self) -> bool:
        return any([index.refresh() for index in self._indexes]) or self._has_gaps  # noqa: C419

    def focus(self, paths: Iterable[str], since_ns: int) -> bool:
        """Hear of every change to these paths. True if one may have come since that time, but before its watch."""
        self._sensitive = set(paths)
        new = set()
        for folder in {path.rpartition("/")[0] for path in self._sensitive}:
            if (number := self._add(folder or "/", _ALL_CHANGES)) is not None:
                if number not in self._close_ups:
                    new.add(folder)
                self._close_ups[number] = folder
        unheard = [path for path in self._sensitive if path.rpartition("/")[0] in new]
        return any(_has_changed(path or "/", since_ns) for path in (*new, *unheard))

    def catch_up(self, *, every_entry: bool) -> bool:
        """True if the mounts may need to change. Without `every_entry`, new files are judged by name alone."""
        changed = False
        events = inotify.read(self.descriptor) if self.descriptor >= 0 else ()
        for index in self._indexes:
            index.require_in_place()
        for number, mask, name in events:
            if mask & (inotify.OVERFLOWED | inotify.MOVED_ITSELF):
                self.look_again()
                changed = True
            elif mask & inotify.UNWATCHED:
                self._close_ups.pop(number, None)
                self._folders.pop(number, None)
            else:
                changed |= f"{self._close_ups.get(number)}/{name}" in self._sensitive
                if number in self._folders:
                    index, folder = self._folders[number]
                    if every_entry or mask & inotify.IS_FOLDER or self._rules.kind_by_name(index.path_of(folder), name):
                        changed |= index.update(folder, name)
        return changed

    def _watch_folder(self, index: Index, folder: str) -> None:
        events = _ALL_CHANGES if folder == "." else _ARRIVALS
        if (number := self._add(f"/proc/self/fd/{index.descriptor}/{folder}", events)) is not None:
            self._folders[number] = index, folder

    def _add(self, path: str, events: int) -> int | None:
        if self.descriptor < 0:
            return None
        try:
            return inotify.watch(self.descriptor, path, events)
        except OSError as error:
            self._has_gaps |= error.errno in (errno.ENOSPC, errno.ENOMEM)
            return None


def _has_changed(path: str, since_ns: int) -> bool:
    try:
        changed_ns = os.lstat(path).st_ctime_ns
    except OSError:
        return False  # If it has only just gone, its folder has changed.
    return changed_ns >= since_ns - (TICK_NS if changed_ns % _SECOND_NS else 2 * _SECOND_NS)
