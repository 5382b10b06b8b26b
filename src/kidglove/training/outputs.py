"""Taking a task's declared outputs from the agent's layers into a layer of their own.

It works on copies, which nothing can change, and goes down one name at a time, so no link is ever followed.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from kidglove.host import nodes
from kidglove.host.nodes import OPAQUE
from kidglove.storage.layers import copying
from kidglove.storage.layers.walk import FOLDER, walk


class Output(NamedTuple):
    layers: tuple[str, ...]  # the agent's, topmost first
    names: tuple[str, ...]  # the way down to it in those
    destination: str  # a layer
    new_names: tuple[str, ...]  # and the way down in that
    beneath: tuple[str, ...]  # the grader's own layers, which that will lie on


def carry(outputs: Sequence[Output]) -> None:
    """Run through `privileged.call`."""
    for output in outputs:
        found, hides_baseline, above = _descend(output.layers, output.names)
        if found or hides_baseline:
            _place(found, hides_baseline, _make_way(output, above))


def _descend(layers: Sequence[str], names: Sequence[str]) -> tuple[list[str], bool, list[os.stat_result | None]]:
    """As `_look_up`, and the status of each folder on the way."""
    found, hides_baseline = list(layers), False
    above: list[os.stat_result | None] = []
    for name in names:
        found = [place for place in found if stat.S_ISDIR(os.lstat(place).st_mode)]
        above.append(os.lstat(found[0]) if found else None)
        found, is_replaced = _look_up(found, name)
        hides_baseline |= is_replaced
    return found, hides_baseline, above


def _look_up(folders: list[str], name: str) -> tuple[list[str], bool]:
    """The entries that show under this name, and whether they hide what lies beneath the layers."""
    found: list[str] = []
    for place in (f"{folder}/{name}" for folder in folders):
        if not os.path.lexists(place):
            continue
        if not stat.S_ISDIR(os.lstat(place).st_mode):
            return found or [place], True
        found.append(place)
        if OPAQUE in os.listxattr(place) and os.getxattr(place, OPAQUE) == b"y":
            return found, True
    return found, False


def _make_way(output: Output, above: list[os.stat_result | None]) -> str:
    """The folders above an output merge with the baseline's and keep its modes, whatever the agent did to them."""
    own = _descend(output.beneath, output.new_names)[2]
    place = output.destination
    for depth, name in enumerate(("", *output.new_names)[:-1]):
        place = os.path.join(place, name)
        if not os.path.isdir(place):
            os.mkdir(place)
            like = own[depth] or (above[depth] if output.names == output.new_names else None)
            _on_folder(place, like[4:6] if like else (0, 0), like.st_mode if like else 0o755)
    return os.path.join(place, *output.new_names[-1:])


def _on_folder(place: str, owner: tuple[int, int], mode: int) -> None:
    folder = os.open(place, FOLDER)
    try:
        nodes.describe(folder, owner, mode, {})
    finally:
        os.close(folder)


def _place(found: list[str], hides_baseline: bool, destination: str) -> None:
    kind = stat.S_IFMT(os.lstat(found[0]).st_mode) if found else None
    if kind == stat.S_IFREG:
        os.link(found[0], destination, follow_symlinks=False)
        return
    folder = os.open(os.path.dirname(destination), FOLDER)
    try:
        if kind != stat.S_IFDIR:  # It was deleted, or is a link that could lead the grader to its own answers.
            nodes.make_whiteout(folder, os.path.basename(destination))
            return
    finally:
        os.close(folder)
    os.makedirs(destination, exist_ok=True)
    copying.merge(found, destination, copying.CopyOptions(link_files=True))
    if hides_baseline:
        os.setxattr(destination, OPAQUE, b"y")
    _drop_traps(destination)


def _drop_traps(top: str) -> None:
    """A link is kept if it can only lead further down. A named pipe would stall the grader that opens it."""
    folder = os.open(top, FOLDER)
    try:
        with closing(walk([folder])) as entries:
            for entry in filter(None, entries):
                target = entry.target().split("/") if entry.kind == stat.S_IFLNK else ["."]
                if not target[0] or ".." in target or entry.kind == stat.S_IFIFO:
                    os.unlink(entry.name, dir_fd=entry.parent)
                    nodes.make_whiteout(entry.parent, entry.name)
    finally:
        os.close(folder)
