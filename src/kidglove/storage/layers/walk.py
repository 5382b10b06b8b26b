"""Reading a folder, or several layers as the one that they add up to.

Every step is one name from an open folder, so no link is followed and no path grows long. Each layer costs one
descriptor at any depth: the way back is "..", which is checked to be where the walk came from.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from kidglove.core.linux.syscall import syscall, words
from kidglove.errors import KidgloveError
from kidglove.host.nodes import OPAQUE, ORIGIN, OVERLAY_ATTRIBUTES, State, attributes_of, is_whiteout

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
DEEPEST = 20_000
_HANDLE = getattr(os, "O_PATH", 0) | os.O_NOFOLLOW | os.O_CLOEXEC  # macOS lacks it, and must be able to import this
_WITHIN_MOUNT = words(_HANDLE, 0, 1)  # struct open_how, with RESOLVE_NO_XDEV


class Entry:
    """Valid until the walk goes on. Set `skip` on a folder to pass over what is in it."""

    __slots__ = ("handle", "lowest", "name", "opaque", "parent", "skip", "status")

    def __init__(self, parent: int, name: str, handle: int) -> None:
        self.parent, self.name, self.handle = parent, name, handle
        self.status = os.fstat(handle)
        self.opaque = self.skip = False
        self.lowest = parent  # the folder in the lowest layer that has this name

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.status.st_mode)

    @property
    def whiteout(self) -> bool:
        return is_whiteout(self.status)

    def open(self) -> int:
        """The very file that `status` describes, whatever has its name by now. A lease on it cannot make us wait."""
        return os.open(f"/proc/self/fd/{self.handle}", os.O_RDONLY | os.O_NONBLOCK)

    def target(self) -> str:
        return os.readlink("", dir_fd=self.handle)

    def came_from_beneath(self) -> bool:
        """Whether the kernel copied this file up from what lies beneath all the layers."""
        path = f"/proc/self/fd/{self.lowest}/{self.name}"
        try:
            return ORIGIN in os.listxattr(path, follow_symlinks=False) and stat.S_ISREG(os.lstat(path).st_mode)
        except OSError:
            return False

    def attributes(self) -> dict[str, bytes]:
        if self.kind not in (stat.S_IFREG, stat.S_IFDIR):
            return {}
        found = attributes_of(f"/proc/self/fd/{self.handle}", is_handle=True)
        return {name: value for name, value in found.items() if is_kept(name)}

    def state(self) -> State:
        state = State.from_status(self.status, self.target() if self.kind == stat.S_IFLNK else "")
        state.accessed, state.attributes = self.status.st_atime_ns, self.attributes()
        return state


@contextmanager
def closed_after(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def opened_layers(folders: Sequence[str]) -> Iterator[list[int]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closed_after(os.open(folder, FOLDER))) for folder in folders]


@contextmanager
def entries_of(folder: str) -> Iterator[Iterator[Entry | None]]:
    """As `walk`, for one folder."""
    with opened_layers([folder]) as top, closing(walk(top)) as steps:
        yield steps


def is_kept(attribute: str) -> bool:
    return attribute.startswith("user.") and not attribute.startswith(OVERLAY_ATTRIBUTES)


class Cursor:
    """A place in a tree of folders."""

    def __init__(self, root: int) -> None:
        self.folder = os.open(f"/proc/self/fd/{root}", os.O_RDONLY | os.O_DIRECTORY)
        self._above: list[os.stat_result] = []

    def down(self, name: str, start: int | None = None) -> None:
        here = os.fstat(self.folder)
        self._move(os.open(name, FOLDER, dir_fd=self.folder if start is None else start))
        self._above.append(here)

    def up(self) -> None:
        self._move(os.open("..", FOLDER, dir_fd=self.folder))
        if not os.path.samestat(os.fstat(self.folder), self._above.pop()):
            raise KidgloveError("a folder was moved while it was being read: try again")

    def _move(self, folder: int) -> None:
        os.close(self.folder)
        self.folder = folder

    def close(self) -> None:
        os.close(self.folder)


def walk(layers: Sequence[int], *, cross_mounts: bool = True) -> Generator[Entry | None]:
    """Yield the top folder, then everything beneath in order of name, with None at the end of each folder.

    `layers` are topmost first. Whiteouts are yielded unless an opaque folder has made them pointless.
    """
    cursors: list[Cursor] = []
    try:
        cursors.extend(Cursor(layer) for layer in layers)
        yield Entry(-1, "", cursors[0].folder)
        levels = [(cursors, _listing(cursors), False)]
        while levels:
            present, names, is_shadowed = levels[-1]
            if not names:
                levels.pop()
                for cursor in present if levels else ():
                    cursor.up()
                yield None
                continue
            name, having = names.pop()
            found: list[Entry] = []
            try:
                _look_up(name, having, found, cross_mounts)
                if not found or (is_shadowed and found[0].whiteout):
                    continue
                found[0].lowest = having[-1].folder
                yield found[0]
                if found[0].kind == stat.S_IFDIR and not found[0].skip:
                    if len(levels) > DEEPEST:
                        raise KidgloveError(f"folders are nested more than {DEEPEST} deep: remove them")
                    entered = having[: len(found)]
                    for cursor, entry in zip(entered, found, strict=True):
                        cursor.down(".", entry.handle)
                    levels.append((entered, _listing(entered), is_shadowed or found[0].opaque))
            finally:
                for entry in found:
                    os.close(entry.handle)
    finally:
        for cursor in cursors:
            cursor.close()


def _listing(cursors: list[Cursor]) -> list[tuple[str, list[Cursor]]]:
    present: dict[str, list[Cursor]] = {}
    for cursor in cursors:
        for name in os.listdir(cursor.folder):
            present.setdefault(name, []).append(cursor)
    return sorted(present.items(), key=lambda item: os.fsencode(item[0]), reverse=True)


def _look_up(name: str, present: list[Cursor], found: list[Entry], cross_mounts: bool) -> None:
    """Add the topmost entry of this name to `found`, and the folders that show through it."""
    for cursor in present:
        try:
            if cross_mounts:
                handle = os.open(name, _HANDLE, dir_fd=cursor.folder)
            else:
                handle = syscall("openat2", cursor.folder, os.fsencode(name), _WITHIN_MOUNT, len(_WITHIN_MOUNT))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EXDEV):
                return
            raise
        entry = Entry(cursor.folder, name, handle)
        if found and entry.kind != stat.S_IFDIR:
            os.close(handle)
            found[0].opaque = True
            return
        found.append(entry)
        if entry.kind != stat.S_IFDIR:
            return
        if _is_opaque(handle):
            found[0].opaque = True
            return


def _is_opaque(handle: int) -> bool:
    try:
        return os.getxattr(f"/proc/self/fd/{handle}", OPAQUE) == b"y"
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return False
