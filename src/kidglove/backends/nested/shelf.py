"""Where payloads are kept. Each is a folder, with a listing beside it of the files that it was made from.

The listing is written last and removed first, so a folder without one is unfinished. An owner holds a shared lock on
each folder that it has used for as long as it lives, and so for as long as its sandboxes do.
"""

from __future__ import annotations

import fcntl
import json
import os

from kidglove.host import sessions
from kidglove.policy.places import state_folder, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_FORMAT = 1
_LISTING = ".json"


class locked:
    """Around `find`, `add` and `hold`."""

    def __enter__(self) -> None:
        self._lock = _lock(state_folder("guests"), fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # even if a forked child has a copy
        os.close(self._lock)


def digest(*parts: object) -> str:
    return sessions.name_for(repr(parts))[:16]


def find(family: str) -> tuple[str, Any] | None:
    """The folder that is up to date, and the facts that were added with it."""
    for folder in _folders(f"{_FORMAT}-{family}-"):
        if (facts := _facts_if_current(folder)) is not None:
            return folder, facts
    return None


def add(family: str, sources: Iterable[str], fill: Callable[[str], None], facts: object) -> str:
    _remove_outdated(f"{_FORMAT}-{family}-")
    stamps = _stamps(sources)
    folder = f"{state_folder('guests')}/{_FORMAT}-{family}-{digest(stamps)}"
    while os.path.lexists(folder):  # It has lost its listing, and is still in use.
        folder += "+"
    os.mkdir(folder)
    fill(folder)
    write_atomically(folder + _LISTING, json.dumps([stamps, facts]).encode())
    return folder


def hold(folder: str) -> None:
    _lock(folder, fcntl.LOCK_SH)


def collect() -> int:
    """Remove those that are outdated and not in use. Returns how many."""
    with locked():
        return _remove_outdated(f"{_FORMAT}-")


def _remove_outdated(prefix: str) -> int:
    removed = 0
    for folder in _folders(prefix):
        if _facts_if_current(folder) is None:
            try:
                os.close(_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                continue
            if os.path.lexists(folder + _LISTING):
                os.unlink(folder + _LISTING)
            sessions.remove_tree(folder)
            removed += 1
    return removed


def _folders(prefix: str) -> list[str]:
    with os.scandir(state_folder("guests")) as entries:
        return [each.path for each in entries if each.name.startswith(prefix) and each.is_dir(follow_symlinks=False)]


def _facts_if_current(folder: str) -> Any:
    try:
        with open(folder + _LISTING, "rb") as listing:
            stamps, facts = json.load(listing)
        return facts if _stamps(stamps) == stamps else None
    except (OSError, ValueError, TypeError):
        return None


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    return {path: [(status := os.stat(path)).st_size, status.st_mtime_ns] for path in sorted(paths)}


def _lock(folder: str, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
