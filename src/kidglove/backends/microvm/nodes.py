"""Which file each of the VM's inode numbers stands for.

A node is a name in a parent, and is found afresh from the view's root for each request, following no link. So a mask
placed a moment ago holds at once, nothing the VM says leads out of the view, and the table can be saved.
"""

from __future__ import annotations

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    Place = tuple[int, bytes]  # a parent's number and a name

ROOT = 1
_HANDLE = os.O_PATH | os.O_NOFOLLOW
_DEEPEST = 4096


def identity_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_ino, stat.S_IFMT(status.st_mode)


class Node:
    __slots__ = ("files", "identity", "is_live", "lookups", "number", "places")

    def __init__(self, number: int, identity: tuple[int, int, int], is_live: bool) -> None:
        self.number = number
        self.identity = identity
        self.is_live = is_live  # The host may change it, so the VM must not cache it.
        self.lookups = 0
        self.places: list[Place] = []  # several for hard links, none once removed
        self.files: list[int] = []  # descriptors, while it is open


class Nodes:
    """`live` are the paths in the view that the host may change."""

    def __init__(self, view: int, live: Iterable[str]) -> None:
        self._view = view
        self._live = {tuple(os.fsencode(path).split(b"/")[1:]) for path in live}
        self._by_number = {ROOT: Node(ROOT, identity_of(os.fstat(view)), False)}
        self._by_place: dict[Place, Node] = {}
        self._by_identity: dict[tuple[int, int, int], Node] = {}
        self._last_number = ROOT

    def __getitem__(self, number: int) -> Node:
        try:
            return self._by_number[number]
        except KeyError:
            raise OSError(errno.ESTALE, "no such node") from None

    def names(self, node: Node) -> list[bytes]:
        names: list[bytes] = []
        while node.number != ROOT:
            if not node.places or len(names) > _DEEPEST:
                raise OSError(errno.ENOENT, "removed")
            parent, name = node.places[-1]
            names.append(name)
            node = self[parent]
        return names[::-1]

    def reach(self, node: Node) -> int:
        """A path descriptor, for the caller to close."""
        handle = os.dup(self._view)
        for name in self.names(node):
            try:
                deeper = os.open(name, _HANDLE, dir_fd=handle)
            except (FileNotFoundError, NotADirectoryError):
                raise OSError(errno.ESTALE, "moved by the host") from None  # The VM then looks the path up again.
            finally:
                os.close(handle)
            handle = deeper
        return handle

    def found(self, parent: Node, name: bytes, status: os.stat_result, *, is_new: bool = False) -> Node:
        """Count a lookup. `is_new`: it was just made, so its inode number may be a removed file's."""
        place, identity = (parent.number, name), identity_of(status)
        node = None if is_new else self._by_place.get(place)
        # An overlay's folders do not keep their inode numbers.
        if node and node.identity != identity and not node.identity[2] == identity[2] == stat.S_IFDIR:
            node = None
        if node is None:
            self.removed(place)
            is_live = parent.is_live or (*self.names(parent), name) in self._live
            node = None if is_new else self._same_file(identity, status, is_live)
            if node is None:
                self._last_number += 1
                node = self._by_number[self._last_number] = Node(self._last_number, identity, is_live)
            self._put(node, place)
        self.refresh(node, status)
        node.lookups += 1
        return node

    def _same_file(self, identity: tuple[int, int, int], status: os.stat_result, is_live: bool) -> Node | None:
        """A hard link of a known file, or a known file or folder that the host has moved."""
        node = self._by_identity.get(identity)
        if node is None or node.is_live != is_live or not node.places:
            return None
        if status.st_nlink > 1 and identity[2] != stat.S_IFDIR:
            return node
        if self._status(node, identity):  # It is mounted in two places.
            return None
        for place in list(node.places):
            self.removed(place)
        return node

    def _status(self, node: Node, identity: tuple[int, int, int] | None = None) -> os.stat_result | None:
        try:
            handle = self.reach(node)
        except OSError:
            return None
        status = os.fstat(handle)
        os.close(handle)
        return status if identity in (None, identity_of(status)) else None

    def refresh(self, node: Node, status: os.stat_result) -> None:
        """An overlay may give a file another inode number when it is first changed."""
        self._unlist(node)
        node.identity = identity_of(status)
        self._by_identity[node.identity] = node

    def _unlist(self, node: Node) -> None:
        if self._by_identity.get(node.identity) is node:
            del self._by_identity[node.identity]

    def _put(self, node: Node, place: Place) -> None:
        node.places.append(place)
        self._by_place[place] = node

    def linked(self, node: Node, place: Place) -> None:
        self.removed(place)
        self._put(node, place)
        node.lookups += 1

    def removed(self, place: Place) -> Node | None:
        node = self._by_place.pop(place, None)
        if node:
            node.places.remove(place)
        return node

    def renamed(self, old: Place, new: Place, *, exchange: bool) -> None:
        moved, replaced = self.removed(old), self.removed(new)
        for node, place in ((moved, new), (replaced if exchange else None, old)):
            if node:
                self._put(node, place)
                if status := self._status(node):
                    self.refresh(node, status)

    def forget(self, number: int, lookups: int) -> None:
        node = self._by_number.get(number)
        if node and number != ROOT:
            node.lookups -= lookups
            if node.lookups <= 0:
                for place in list(node.places):
                    self.removed(place)
                self._unlist(node)
                del self._by_number[number]

    def saved(self) -> list[Any]:
        rows = []
        for node in self._by_number.values():
            places = [(parent, name.hex()) for parent, name in node.places]
            rows.append((node.number, node.identity[2], node.is_live, node.lookups, places))
        return [self._last_number, rows]

    def restore(self, saved: list[Any]) -> None:
        """The files are copies by now, so each node takes on whatever is at its place."""
        self._last_number, rows = saved
        for number, kind, is_live, lookups, places in rows:
            node = self._by_number[number] = Node(number, (0, 0, kind), is_live)
            node.lookups = lookups
            for parent, name in places:
                self._put(node, (parent, checked_name(bytes.fromhex(name))))
        for node in self._by_number.values():
            if status := self._status(node):
                self.refresh(node, status)


def checked_name(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise OSError(errno.EINVAL, "not a file name")
    return name
