"""Getting a change onto the disk, and noticing one that may not have got there.

Overlays are mounted `volatile`, so a sandbox's writes are not flushed even when it asks for that. From before a run
until its writes are flushed, the change holds a link whose text names the machine's present boot.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator

from kidglove.core.linux.syscall import checked, libc
from kidglove.storage.changes.tree import Tree, is_folder, join, parent_of

_MARK = "unflushed"
_MOST_ONE_BY_ONE = 64  # For more, flushing the whole filesystem is usually quicker.


def mark(folder: str) -> None:
    if not is_marked(folder):
        os.symlink(_boot(), f"{folder}/{_MARK}")
        flush_names(folder)


def is_marked(folder: str) -> bool:
    return os.path.islink(f"{folder}/{_MARK}")


def is_cut_off(folder: str) -> bool:
    """Whether the machine went down while the change had writes that were not flushed."""
    if not is_marked(folder) or os.readlink(f"{folder}/{_MARK}") == _boot():
        return False
    try:
        return bool(os.listdir(f"{folder}/upper"))
    except OSError:
        return True


def secure(folder: str) -> None:
    """Flush a change that no sandbox has, and take its mark away."""
    if is_marked(folder) and not is_cut_off(folder):
        flush_all(folder)
        os.unlink(f"{folder}/{_MARK}")
        flush_names(folder)


def flush_all(folder: str) -> None:
    with Tree(os.path.realpath(folder)) as tree:
        flush(tree, _everything(tree))


def flush_names(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush(tree: Tree, paths: Iterable[str]) -> None:
    """These paths, or their absence."""
    try:
        wanted: set[str] = set()
        for path in paths:
            wanted |= {path, parent_of(path)}
            if len(wanted) > _MOST_ONE_BY_ONE:
                break
        else:
            for path in wanted:
                _flush_one(tree, path)
            return
    except PermissionError:
        pass  # Its mode lets nobody open it.
    top = tree.open_folder("")
    try:
        checked("syncfs", libc.syncfs(top))
    finally:
        os.close(top)


def _flush_one(tree: Tree, path: str) -> None:
    """A link, FIFO or whiteout is flushed with its folder."""
    status = tree.look(path)
    if status and stat.S_ISREG(status.st_mode):
        with tree.open(path) as file:
            os.fsync(file)
    elif is_folder(status):
        folder = tree.open_folder(path)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _everything(tree: Tree) -> Iterator[str]:
    waiting = [name for name in tree.names("") if name != "work"]  # That one is the overlay's own scratch folder.
    while waiting:
        yield (path := waiting.pop())
        if is_folder(tree.look(path)):
            waiting += [join(path, name) for name in tree.names(path)]


def _boot() -> str:
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        return file.read().strip()
