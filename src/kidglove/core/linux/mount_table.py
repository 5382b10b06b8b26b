"""Which entries of a filesystem have something mounted on them, through whichever of its mounts."""

from __future__ import annotations

import os


class Place:
    """An entry, by its filesystem and its path from that filesystem's own root."""

    def __init__(self, device: bytes, path: bytes) -> None:
        self._key = device + b":" + path.rstrip(b"/") + b"/"

    def holds(self, other: Place) -> bool:
        """A place holds itself."""
        return other._key.startswith(self._key)


class _Mount:
    def __init__(self, line: bytes) -> None:
        self.id, self.parent, self._device, root, point = line.split(b" ")[:5]
        self._root, self.point = _unescape(root).rstrip(b"/"), _unescape(point).rstrip(b"/")

    def place(self, path: bytes) -> Place:
        return Place(self._device, self._root + path[len(self.point) :])


def mount_of(handle: int) -> bytes:
    with open(f"/proc/self/fdinfo/{handle}", "rb") as info:
        return info.read().partition(b"mnt_id:")[2].split()[0]


def place_of(folder: int, name: bytes) -> Place:
    path = os.readlink(b"/proc/self/fd/%d" % folder).rstrip(b"/") + b"/" + name
    return _mounts("self")[mount_of(folder)].place(path)


def mount_points(*processes: str) -> list[Place]:
    """In the mount namespaces of these processes."""
    return [
        mounts[mount.parent].place(mount.point)
        for mounts in map(_mounts, processes)
        for mount in mounts.values()
        if mount.parent in mounts
    ]


def own_points() -> list[str]:
    return sorted({os.fsdecode(mount.point) for mount in _mounts("self").values()})


def _mounts(process: str) -> dict[bytes, _Mount]:
    with open(f"/proc/{process}/mountinfo", "rb") as table:
        return {mount.id: mount for mount in map(_Mount, table)}


def _unescape(field: bytes) -> bytes:
    """The kernel writes blanks and backslashes in octal."""
    first, *rest = field.split(b"\\")
    return first + b"".join([bytes((int(part[:3], 8),)) + part[3:] for part in rest])
