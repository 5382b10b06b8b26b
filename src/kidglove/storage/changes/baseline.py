"""What the host had when the sandbox changed a path, so that a later change on the host is noticed.

A note is None for a path that was absent, `DURING_RUN`, or [mode, inode, size, mtime, ctime, digest].
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from typing import Any

from kidglove.storage.changes import change_store
from kidglove.storage.changes.compare import Comparison, Pair
from kidglove.storage.changes.tree import folders_above, is_folder, parent_of

Note = list[Any] | str | None

DURING_RUN = "during the run"


def settle(folder: str, renewed: Collection[str] = ()) -> int:
    """Note the paths that are new in the change, and count those that differ. `renewed` are ones we just wrote."""
    with Comparison(folder) as comparison:
        known, cleared = comparison.baseline["paths"], set(comparison.baseline["cleared"])
        renewed = frozenset(renewed)
        changes = comparison.changes
        needed = {""}
        for pair in changes:
            path = pair.path
            while path not in needed:
                needed.add(path)
                path = parent_of(path)
        notes: dict[str, Note] = {}
        idle = []
        for pair in comparison.pairs:
            path = pair.path
            if path not in needed and not (pair.shadowed and parent_of(path) in notes):
                if parent_of(path) in needed:
                    idle.append(pair)
            elif path in renewed:
                notes[path] = _note(comparison, pair)
            elif path in known:
                notes[path] = known[path]
            elif parent_of(path) in cleared:
                notes[path] = None  # All that the folder held was noted when it was deleted.
            else:
                notes[path] = DURING_RUN if _changed_during_run(comparison, pair) else _note(comparison, pair)
        cleared = {pair.path for pair in comparison.pairs if pair.clears and pair.path in notes}
        change_store.save(f"{folder}/baseline.json", {"paths": notes, "cleared": sorted(cleared)})
        for pair in idle:
            _prune(comparison, pair)
        return len(changes)


def conflict(comparison: Comparison, pair: Pair) -> str | None:
    """What happened on the host, if anything did."""
    note, old = comparison.baseline["paths"].get(pair.path), pair.old
    if note is None:
        return "appeared" if old else None
    if old is None:
        return "vanished"
    if note == DURING_RUN or note[0] != old.st_mode:
        return "changed"
    if is_folder(old) or is_unchanged(note, old):
        return None
    return None if note[5] and note[5] == comparison.host.content(pair.path, old) else "changed"


def stamp(status: os.stat_result) -> list[Any]:
    # Removing one name of a file changes the ctime of its others.
    ctime = status.st_ctime_ns if status.st_nlink == 1 else 0
    return [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, ctime]


def is_unchanged(noted: list[Any], status: os.stat_result) -> bool:
    return noted[:4] == stamp(status)[:4] and noted[4] in (0, status.st_ctime_ns)


def _note(comparison: Comparison, pair: Pair) -> Note:
    """With a digest, `touch` or `git stash` and back is no conflict. Deleted trees are too large to be read."""
    if pair.old is None:
        return None
    is_read = pair.exclusion is None and (pair.new or not pair.shadowed)
    try:
        content = comparison.host.content(pair.path, pair.old) if is_read else ""
    except PermissionError:
        content = ""
    return [*stamp(pair.old), content]


def _changed_during_run(comparison: Comparison, pair: Pair) -> bool:
    since_ns: int = comparison.constraints["since_ns"]
    if pair.old:
        is_mere_parent = is_folder(pair.old) and not pair.clears and not pair.differs
        return pair.old.st_ctime_ns > since_ns and not is_mere_parent
    if pair.new is None or pair.shadowed or pair.exclusion:
        return False
    # Nothing on the host says what a folder used to hold. But the kernel marks what it copied from there.
    if "user.overlay.origin" not in comparison.upper.attributes(pair.path):
        return False
    nearest = next(filter(None, map(comparison.host.look, (*folders_above(pair.path), ""))))
    return nearest.st_ctime_ns > since_ns


def _prune(comparison: Comparison, pair: Pair) -> None:
    """What was only copied up, or has been applied, would otherwise hide the host's later edits."""
    parent, name = comparison.upper.at(pair.path)
    if pair.new and stat.S_ISDIR(pair.new.st_mode):
        aside = f"{comparison.folder}/{os.urandom(8).hex()}.dropped"
        os.rename(name, aside, src_dir_fd=parent)
        os.chmod(aside, 0o700)
        change_store.drop(aside)
    else:
        os.unlink(name, dir_fd=parent)
