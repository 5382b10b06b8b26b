"""Copying a folder, or merging layers, into a new layer. Run through `privileged.call`."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence

from kidglove.errors import KidgloveError
from kidglove.host import nodes
from kidglove.host.sessions import remove_tree
from kidglove.record import Record
from kidglove.storage.layers.walk import FOLDER, Cursor, Entry, closed_after, opened_layers, walk
from kidglove.text import printable

_IDS = 65536


class CopyOptions(Record):
    owner_shift: int = 0
    keep_owners: bool = True
    cross_mounts: bool = True
    link_files: bool = False  # only between layers, which never change
    # By relative path: content to stand in for a file, or None to leave the path out.
    replaced: tuple[tuple[str, bytes | None], ...] = ()
    drop_emptied: bool = False  # folders that are empty but for what was left out
    only: tuple[tuple[str, ...], ...] = ((),)  # each is a way down, by names: what is on it or beyond its end


def copy(source: int, destination: str, options: CopyOptions) -> tuple[int, int, bool]:
    """Fill an empty folder. Returns the number of entries, the bytes of data, and whether it made hard links."""
    return _Copy(options).run([source], destination)


def merge(layers: Sequence[str], destination: str, options: CopyOptions) -> tuple[int, int, bool]:
    with opened_layers(layers) as opened:
        return _Copy(options).run(opened, destination)


class _Replacements:
    """The replaced paths as a tree, so that a deep walk never has to spell out where it is."""

    def __init__(self) -> None:
        self.beneath: dict[str, _Replacements] = {}
        self.here = False
        self.content: bytes | None = None

    def add(self, path: str, content: bytes | None) -> None:
        node = self
        for name in os.path.normpath(path).strip("/").split("/"):
            node = node.beneath.setdefault(name, _Replacements())
        node.here, node.content = True, content


_NONE = _Replacements()


class _Copy:
    def __init__(self, options: CopyOptions) -> None:
        self._options = options
        self._entries = self._size = 0
        # A file with several names gets one more in a folder at the top, from which the others are linked.
        self._links = f".links-{os.urandom(8).hex()}"
        self._linked: set[str] = set()
        self._open: list[tuple[Entry, dict[str, bytes], _Replacements]] = []
        self._longest_way = max(map(len, options.only))

    def run(self, layers: list[int], destination: str) -> tuple[int, int, bool]:
        self._destination = destination
        self._top = os.open(destination, FOLDER)
        try:
            self._cursor = Cursor(self._top)
        except OSError:
            os.close(self._top)
            raise
        steps = walk(layers, cross_mounts=self._options.cross_mounts)
        name = ""
        try:
            for entry in steps:
                name = entry.name if entry else ""
                if entry is None:
                    self._finish_folder()
                elif self._open:
                    self._add(entry)
                else:
                    self._start(entry)
                name = ""
        except OSError as error:
            path = os.path.join(*[folder.name for folder, _, _ in self._open[-20:]], name) or "."
            raise KidgloveError(f"cannot copy {printable(path)}: {error.strerror}") from None
        finally:
            steps.close()
            self._cursor.close()
            os.close(self._top)
        return self._entries, self._size, bool(self._linked)

    def _start(self, top: Entry) -> None:
        replacements = _Replacements()
        for path, content in self._options.replaced:
            replacements.add(path, content)
        self._open.append((top, top.attributes(), replacements))

    def _add(self, entry: Entry) -> None:
        if self._longest_way and not self._is_wanted(entry):
            entry.skip = True
            return
        folder = self._cursor.folder
        replacement = self._open[-1][2].beneath.get(entry.name, _NONE)
        if replacement.here:
            entry.skip = True
            if replacement.content is None:
                return
            self._stand_in(entry, replacement.content)
        elif entry.kind == stat.S_IFDIR:
            attributes = entry.attributes()
            os.mkdir(entry.name, 0o700, dir_fd=folder)
            self._cursor.down(entry.name)
            self._open.append((entry, attributes, replacement))
        elif entry.whiteout:
            nodes.make_whiteout(folder, entry.name)
        elif entry.kind in (stat.S_IFCHR, stat.S_IFBLK):
            return
        elif self._options.link_files and self._link(entry.parent, entry.name, entry.name):
            self._size += min(entry.status.st_size, entry.status.st_blocks * 512)
        elif entry.status.st_nlink > 1:
            self._make_once(entry)
        else:
            self._make(entry)
        self._entries += 1

    def _is_wanted(self, entry: Entry) -> bool:
        names = (*(folder.name for folder, _, _ in self._open[1 : self._longest_way + 1]), entry.name)
        return any(names[: len(way)] == way[: len(names)] for way in self._options.only)

    def _finish_folder(self) -> None:
        entry, attributes, replacements = self._open[-1]
        folder, top = self._cursor.folder, len(self._open) == 1
        if top and self._linked:
            remove_tree(f"{self._destination}/{self._links}")
        if entry.opaque:
            nodes.make_opaque(folder)
        nodes.describe(folder, self._owner(entry), entry.status.st_mode, attributes)
        is_emptied = self._options.drop_emptied and replacements.beneath and not entry.opaque and not os.listdir(folder)
        os.utime(folder, ns=_times(entry))
        self._open.pop()
        if not top:
            self._cursor.up()
            if is_emptied:
                os.rmdir(entry.name, dir_fd=self._cursor.folder)
                self._entries -= 1

    def _link(self, folder: int, existing: str, name: str) -> bool:
        try:
            os.link(existing, name, src_dir_fd=folder, dst_dir_fd=self._cursor.folder, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            return False
        return True

    def _make_once(self, entry: Entry) -> None:
        shared_name = f"{self._links}/{entry.status.st_dev}-{entry.status.st_ino}"
        if shared_name in self._linked:
            if self._link(self._top, shared_name, entry.name):
                return
            os.unlink(shared_name, dir_fd=self._top)
        elif not self._linked:
            os.mkdir(self._links, 0o700, dir_fd=self._top)
        self._make(entry)
        os.link(entry.name, shared_name, src_dir_fd=self._cursor.folder, dst_dir_fd=self._top, follow_symlinks=False)
        self._linked.add(shared_name)

    def _make(self, entry: Entry) -> None:
        state = entry.state()
        state.user, state.group = self._owner(entry)
        if state.is_file and entry.came_from_beneath():
            state.attributes[nodes.ORIGIN] = b""  # By this, `apply` notices that the host's file has vanished.
        if state.is_file and state.size:
            with closed_after(entry.open()) as source:
                nodes.make(self._cursor.folder, entry.name, state, source)
            self._size += min(state.size, entry.status.st_blocks * 512)
        else:
            nodes.make(self._cursor.folder, entry.name, state)
        if not state.modified:  # which `make` takes for none
            os.utime(entry.name, ns=_times(entry), dir_fd=self._cursor.folder, follow_symlinks=False)

    def _stand_in(self, entry: Entry, content: bytes) -> None:
        """A masked folder becomes an empty one. Attributes stay behind with the content."""
        folder = self._cursor.folder
        if entry.kind == stat.S_IFDIR:
            os.mkdir(entry.name, 0o700, dir_fd=folder)
            made, content = os.open(entry.name, FOLDER, dir_fd=folder), b""
        else:
            made = nodes.create_file(folder, entry.name)
        try:
            nodes.write_at(made, content, 0)
            nodes.describe(made, self._owner(entry), 0o644 if entry.kind == stat.S_IFLNK else entry.status.st_mode, {})
            os.utime(made, ns=_times(entry))
        finally:
            os.close(made)
        self._size += len(content)

    def _owner(self, entry: Entry) -> tuple[int, int]:
        if not self._options.keep_owners:
            return 0, 0
        shift = self._options.owner_shift
        user, group = (n - shift if shift <= n < shift + _IDS else n for n in entry.status[4:6])
        return user, group


def _times(entry: Entry) -> tuple[int, int]:
    return entry.status.st_atime_ns, entry.status.st_mtime_ns


def copy_owner(model: str, folder: str) -> None:
    status = os.stat(model)
    nodes.give((status.st_uid, status.st_gid), folder)
