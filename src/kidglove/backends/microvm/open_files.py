"""The files and folders that a VM has open."""

from __future__ import annotations

import errno
import fcntl
import os
import stat

from kidglove.core.linux.syscall import memfd_create

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.backends.microvm.nodes import Node, Nodes

# Looking a path up takes a few descriptors, and a VM that held them all could no longer be served.
_SPARE_DESCRIPTORS = 16
_MOST_FOLDERS = 1 << 14
_MOST_UNOPENED = 512


def reopen(handle: int, flags: int) -> int:
    """Only regular files: a FIFO or a device is the business of the VM's own kernel."""
    if not stat.S_ISREG(os.fstat(handle).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return os.open(f"/proc/self/fd/{handle}", flags)


class OpenFiles:
    def __init__(self) -> None:
        self._files: dict[int, tuple[Node, int]] = {}
        self.listings: dict[int, list[bytes]] = {0: []}  # each entry as the VM is sent it
        self._unopened: dict[Node, int] = {}
        self._last_number = 0
        self._last_descriptor = os.sysconf("SC_OPEN_MAX") - _SPARE_DESCRIPTORS - _MOST_UNOPENED

    def add(self, node: Node, descriptor: int) -> int:
        if descriptor > self._last_descriptor:
            os.close(descriptor)
            raise OSError(errno.ENFILE, "too many open files")
        self._last_number += 1
        self._hold(self._last_number, node, descriptor)
        return self._last_number

    def _hold(self, number: int, node: Node, descriptor: int) -> None:
        self._files[number] = node, descriptor
        node.files.append(descriptor)

    def unopened(self, node: Node, reach: Callable[[Node], int]) -> int:
        """The latest are kept open, so that a running program outlasts an upgrade of its files on the host."""
        descriptor = self._unopened.pop(node) if node in self._unopened else reopen(reach(node), os.O_RDONLY)
        self._unopened[node] = descriptor
        if len(self._unopened) > _MOST_UNOPENED:
            os.close(self._unopened.pop(next(iter(self._unopened))))
        return descriptor

    def add_listing(self) -> int:
        if len(self.listings) >= _MOST_FOLDERS:
            raise OSError(errno.ENFILE, "too many open folders")
        self._last_number += 1
        self.listings[self._last_number] = []
        return self._last_number

    def __getitem__(self, number: int) -> int:
        if number not in self._files:
            raise OSError(errno.EBADF, "not open")
        return self._files[number][1]

    def release(self, number: int) -> None:
        self.listings.pop(number, None)
        if number in self._files:
            node, descriptor = self._files.pop(number)
            node.files.remove(descriptor)
            os.close(descriptor)

    def saved(self, removed: int) -> list[Any]:
        """No snapshot of files holds one that is open but removed, so its content goes to the file `removed`."""
        rows = []
        spans: dict[int, tuple[int, int]] = {}
        for number, (node, descriptor) in self._files.items():
            if not node.places and node.number not in spans:
                source = reopen(descriptor, os.O_RDONLY)
                try:
                    start = os.lseek(removed, 0, os.SEEK_CUR)
                    spans[node.number] = start, _send(source, 0, os.fstat(source).st_size, removed)
                finally:
                    os.close(source)
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            rows.append((number, node.number, access, spans.get(node.number)))
        listings = [(number, [entry.hex() for entry in entries]) for number, entries in self.listings.items()]
        return [self._last_number, rows, listings]

    def restore(self, saved: list[Any], nodes: Nodes, removed: int) -> None:
        self._last_number, rows, listings = saved
        self.listings = {number: list(map(bytes.fromhex, entries)) for number, entries in listings}
        for number, node_number, access, span in rows:
            try:
                node = nodes[node_number]
                if span and node.files:
                    descriptor = os.dup(node.files[0])
                elif span:
                    descriptor = memfd_create("removed")
                    _send(removed, span[0], span[1], descriptor)
                else:
                    handle = nodes.reach(node)
                    try:
                        descriptor = reopen(handle, access)
                    finally:
                        os.close(handle)
            except OSError:
                continue  # The host has taken it away since. Its holder gets an error at the next use.
            self._hold(number, node, descriptor)


def _send(source: int, start: int, size: int, target: int) -> int:
    done = 0
    while done < size and (sent := os.sendfile(target, source, start + done, size - done)):
        done += sent
    return done
