"""Describing a file, link, FIFO or folder, and making one from its description."""

from __future__ import annotations

import os
import stat
from typing import BinaryIO

from kidglove.record import Record
from kidglove.storage.changes import host_rights
from kidglove.storage.changes.tree import Tree, digest

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Node(Record):
    mode: int  # with the type
    content: str  # a file's digest or a link's target
    times: list[int] | None  # access and modification; None for the time of writing
    owner: list[int] | None
    attributes: dict[str, str]  # the extended ones, in hex

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def describe(status: os.stat_result, content: str, attributes: dict[str, bytes] | None = None) -> Node:
    owner = None if host_rights.are_borrowed() else [status.st_uid, status.st_gid]
    kept = {key: value.hex() for key, value in (attributes or {}).items() if not key.startswith("user.overlay.")}
    return Node(status.st_mode, content, [status.st_atime_ns, status.st_mtime_ns], owner, kept)


def is_at(tree: Tree, path: str, node: Node | None) -> bool:
    """Times do not count, nor does a folder's mode or what it holds."""
    status = tree.look(path)
    if status is None or node is None:
        return status is None and node is None
    if node.is_folder:
        return stat.S_ISDIR(status.st_mode)
    return status.st_mode == node.mode and tree.content(path, status) == node.content


def copy(source: BinaryIO, name: str, folder: int | None = None) -> str:
    """Returns the digest of what was written."""
    file = os.open(name, _NEW_FILE, 0o600, dir_fd=folder)
    try:
        return digest(source.fileno(), file)
    finally:
        os.close(file)


def draft(tree: Tree, path: str, node: Node, source: Tree, source_path: str) -> None:
    """Make it, under a name that nothing has. A folder is left open, to be given its mode once it is filled."""
    parent, name = tree.at(path)
    if node.is_folder:
        os.mkdir(name, 0o700, dir_fd=parent)
        return
    if stat.S_ISLNK(node.mode):
        os.symlink(node.content, name, dir_fd=parent)
    elif stat.S_ISFIFO(node.mode):
        os.mkfifo(name, 0o600, dir_fd=parent)
    else:
        with source.open(source_path) as file:
            if copy(file, name, parent) != node.content:
                raise OSError(f"{source_path} changed while it was copied")
    set_metadata(tree, path, node)


def set_metadata(tree: Tree, path: str, node: Node) -> None:
    """The owner and attributes are set where the user may. The mode follows them, since both can alter it."""
    parent, name = tree.at(path)
    try:
        if node.owner and not host_rights.are_borrowed():
            os.chown(name, node.owner[0], node.owner[1], dir_fd=parent, follow_symlinks=False)
    except OSError:
        pass
    for key, value in node.attributes.items():
        try:
            os.setxattr(f"/proc/self/fd/{parent}/{name}", key, bytes.fromhex(value), follow_symlinks=False)
        except OSError:
            continue
    tree.chmod(path, stat.S_IMODE(node.mode))
    if node.times:
        set_times(tree, path, node.times)


def set_times(tree: Tree, path: str, times: list[int]) -> None:
    parent, name = tree.at(path)
    os.utime(name, ns=(times[0], times[1]), dir_fd=parent, follow_symlinks=False)


def remove(tree: Tree, path: str) -> None:
    """A folder must be empty."""
    if status := tree.look(path):
        parent, name = tree.at(path)
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=parent)
