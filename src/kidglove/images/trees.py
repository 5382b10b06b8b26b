"""Work on an image's files, which may have any mode and owner, and so is done through `privileged.call`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from kidglove.layers import copying, privileged
from kidglove.layers.walk import FOLDER, Entry, walk


def unpack(archive: str, tree: str, most: int) -> str:
    """Make `tree` a layer in overlayfs form. Returns the digest of the archive's plain bytes."""
    from kidglove.images import unpacking

    os.mkdir(tree)
    return privileged.call(unpacking.unpack, archive, tree, most)


def flatten(layers: list[str], tree: str, *, is_lowest: bool) -> None:
    """Make `tree` of hard links to what the layers, topmost first, add up to."""
    os.mkdir(tree)
    privileged.call(_flatten, layers, tree, is_lowest)


def size(folder: str) -> int:
    return privileged.call(_size, folder)


def remove(folders: list[str]) -> None:
    for folder in folders:
        privileged.remove(folder)


def _flatten(layers: list[str], tree: str, is_lowest: bool) -> None:
    if layers:
        copying.merge(layers, tree, copying.Manner(link_files=True))
    if is_lowest:  # Nothing is left for a whiteout to hide.
        with _entries(tree) as entries:
            for entry in entries:
                if entry.whiteout:
                    os.unlink(entry.name, dir_fd=entry.parent)
    os.chmod(tree, 0o755)


def _size(folder: str) -> int:
    with _entries(folder) as entries:
        return sum({each.status.st_ino: each.status.st_size for each in entries if each.kind == stat.S_IFREG}.values())


@contextmanager
def _entries(folder: str) -> Iterator[Iterator[Entry]]:
    top = os.open(folder, FOLDER)
    steps = walk([top])
    try:
        yield filter(None, steps)
    finally:
        steps.close()
        os.close(top)
