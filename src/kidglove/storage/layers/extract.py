"""Unpacking an untrusted tar stream as a layer. Run through `privileged.call`.

Nothing is written through a link or above the destination. Devices, the setuid and setgid bits of files, and
attributes outside `user.` are left out.
"""

from __future__ import annotations

import errno
import os
import stat
import tarfile
from collections.abc import Callable

from kidglove.errors import KidgloveError
from kidglove.host import nodes
from kidglove.host.nodes import OPAQUE, is_whiteout
from kidglove.host.sessions import remove_tree
from kidglove.policy.units import format_size
from kidglove.storage.layers.tar import Member, Readable, Reader, malformed
from kidglove.storage.layers.walk import DEEPEST, FOLDER, Cursor, closed_after, is_kept
from kidglove.text import printable

MOST_BYTES = 256 << 30
MOST_ENTRIES = 10_000_000
_CHUNK = 1 << 20

# Given a member's last name: the name that it hides, "" if it hides all of its folder, None for any other member.
Whiteouts = Callable[[str], str | None]


def oci_whiteouts(name: str) -> str | None:
    if name == ".wh..wh..opq":
        return ""
    return name[4:] or None if name.startswith(".wh.") else None


class Allowance:
    """How far archives may expand. Several can share one."""

    def __init__(self, size: int = MOST_BYTES, entries: int = MOST_ENTRIES) -> None:
        self.most_size, self.most_entries = size, entries
        self.size = self.entries = 0

    def fit(self, folder: int) -> None:
        """Leave a tenth of the room that the disk has now."""
        disk = os.statvfs(folder)
        if disk.f_blocks:
            self.most_size = min(self.most_size, self.size + disk.f_bavail * disk.f_frsize * 9 // 10)
        if disk.f_files:
            self.most_entries = min(self.most_entries, self.entries + disk.f_favail * 9 // 10)

    def spend(self, size: int = 0, entries: int = 0) -> None:
        self.size += size
        self.entries += entries
        if self.size > self.most_size or self.entries > self.most_entries:
            most = format_size(self.most_size) if self.size > self.most_size else f"{self.most_entries} files"
            raise KidgloveError(f"the archive expands to more than {most}: free some disk, or use a smaller one")


def extract(
    stream: Readable, destination: str, *, whiteouts: Whiteouts | None = None, allowance: Allowance | None = None
) -> tuple[int, int]:
    """Fill a folder that nobody else can reach. Returns the entries and bytes. After an error, remove the folder.

    Without `whiteouts` the archive is in overlayfs form itself. The stream is read up to the tar's end marker.
    """
    allowance = allowance or Allowance()
    entries, size = allowance.entries, allowance.size
    with closed_after(os.open(destination, FOLDER)) as top:
        allowance.fit(top)
        _Extraction(Reader(stream), top, whiteouts, allowance).run()
    return allowance.entries - entries, allowance.size - size


def extract_oci_layer(source: int, destination: str, most_bytes: int, most_entries: int) -> None:
    """As `extract`. What follows the end marker is read too, so that the sender can finish."""
    with open(source, "rb", _CHUNK, closefd=False) as stream:
        extract(stream, destination, whiteouts=oci_whiteouts, allowance=Allowance(most_bytes, most_entries))
        while stream.read(_CHUNK):
            pass


class _Extraction:
    def __init__(self, reader: Reader, top: int, whiteouts: Whiteouts | None, allowance: Allowance) -> None:
        self._reader, self._top, self._whiteouts, self._allowance = reader, top, whiteouts, allowance
        self._cursor = Cursor(top)
        self._here: list[str] = []
        # Adding to a folder changes its time, so that is put back on the way out.
        self._times = [os.fstat(top).st_mtime_ns]

    def run(self) -> None:
        try:
            for member in self._reader.members():
                try:
                    self._add(member)
                except (OSError, ValueError) as error:
                    raise _refused(member, _reason(error)) from None
            self._go_to([])
            os.utime(self._top, ns=(self._times[0], self._times[0]))
        finally:
            self._cursor.close()

    def _add(self, member: Member) -> None:
        names = _names(member.path, member)
        self._allowance.spend(sum(length for _, length in member.extents), entries=1)
        hidden = self._whiteouts(names[-1]) if self._whiteouts and names else None
        if member.kind == tarfile.DIRTYPE and hidden is None:
            self._add_folder(member, names)
            return
        if not names or hidden in (".", ".."):
            raise _refused(member, "it has no name of its own")
        self._go_to(names[:-1])
        folder, name = self._cursor.folder, names[-1]
        if hidden is not None:
            self._hide(hidden)
        elif member.kind == tarfile.REGTYPE:
            self._vacate(name)
            self._add_file(member, name)
            return
        elif member.kind == tarfile.LNKTYPE:
            self._add_link(member, names)
        elif member.kind == tarfile.SYMTYPE:
            self._vacate(name)
            os.symlink(member.target, name, dir_fd=folder)
            nodes.describe_special(folder, name, member.owner, stat.S_IFLNK, (member.modified, member.modified))
        elif member.kind == tarfile.FIFOTYPE:
            self._vacate(name)
            os.mkfifo(name, 0o600, dir_fd=folder)
            nodes.describe_special(folder, name, member.owner, member.mode & 0o777, (member.modified, member.modified))
        elif member.kind == tarfile.CHRTYPE and member.device == (0, 0) and not self._whiteouts:
            self._hide(name)
        self._take_data(member, None)

    def _add_folder(self, member: Member, names: list[str]) -> None:
        if names:
            self._go_to(names[:-1])
            status = self._status(names[-1])
            if status and not stat.S_ISDIR(status.st_mode) and not is_whiteout(status):
                os.unlink(names[-1], dir_fd=self._cursor.folder)
            self._allowance.spend(entries=-(status is None))  # `_enter` counts it
        self._go_to(names)
        if not self._whiteouts and member.attributes.get(OPAQUE) == b"y":
            nodes.make_opaque(self._cursor.folder)
        nodes.describe(self._cursor.folder, member.owner, member.mode & ~stat.S_ISUID, _attributes(member))
        self._times[-1] = member.modified
        self._take_data(member, None)

    def _add_file(self, member: Member, name: str) -> None:
        with closed_after(nodes.create_file(self._cursor.folder, name)) as file:
            self._take_data(member, file)
            os.ftruncate(file, member.size)
            nodes.describe(file, member.owner, member.mode & ~(stat.S_ISUID | stat.S_ISGID), _attributes(member))
            os.utime(file, ns=(member.modified, member.modified))

    def _take_data(self, member: Member, file: int | None) -> None:
        for start, length in member.extents:
            if start and file is not None:
                self._allowance.spend(max(0, 4096 - length))  # A byte between holes takes a whole block.
            for offset in range(start, start + length, _CHUNK):
                data = self._reader.read(min(_CHUNK, start + length - offset))
                if file is not None:
                    nodes.write_at(file, data, offset)

    def _add_link(self, member: Member, names: list[str]) -> None:
        target = _names(member.target, member)
        if target == names:
            return
        self._vacate(names[-1])
        source = Cursor(self._top)
        try:
            for name in target[:-1]:
                source.down(name)
            existing = target[-1] if target else "."
            os.link(
                existing, names[-1], src_dir_fd=source.folder, dst_dir_fd=self._cursor.folder, follow_symlinks=False
            )
        finally:
            source.close()

    def _hide(self, name: str) -> None:
        """A whiteout hides what is in lower layers, never what its own layer holds."""
        if not name:
            nodes.make_opaque(self._cursor.folder)
        elif not (status := self._status(name)):
            nodes.make_whiteout(self._cursor.folder, name)
        elif stat.S_ISDIR(status.st_mode):
            self._enter(name)
            nodes.make_opaque(self._cursor.folder)

    def _vacate(self, name: str) -> None:
        """The last member of a name wins."""
        if status := self._status(name):
            if stat.S_ISDIR(status.st_mode):
                remove_tree(f"/proc/self/fd/{self._cursor.folder}/{name}")
            else:
                os.unlink(name, dir_fd=self._cursor.folder)

    def _go_to(self, names: list[str]) -> None:
        while self._here != names[: len(self._here)]:
            modified = self._times.pop()
            os.utime(self._cursor.folder, ns=(modified, modified))
            self._cursor.up()
            self._here.pop()
        for name in names[len(self._here) :]:
            self._enter(name)

    def _enter(self, name: str) -> None:
        status = self._status(name)
        if status is None or is_whiteout(status):
            self._allowance.spend(entries=1)
            self._vacate(name)
            os.mkdir(name, 0o700, dir_fd=self._cursor.folder)
            self._cursor.down(name)
            os.chmod(self._cursor.folder, 0o755)
            if status:
                nodes.make_opaque(self._cursor.folder)
        else:
            self._cursor.down(name)
        self._here.append(name)
        self._times.append(os.fstat(self._cursor.folder).st_mtime_ns)

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self._cursor.folder)
        except FileNotFoundError:
            return None


def _names(path: str, member: Member) -> list[str]:
    """An absolute path counts from the destination."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise _refused(member, "it leads out of its folder")
    if len(names) > DEEPEST:
        raise malformed(f"has folders nested more than {DEEPEST} deep")
    return names


def _attributes(member: Member) -> dict[str, bytes]:
    return {name: value for name, value in member.attributes.items() if is_kept(name)}


def _reason(error: OSError | ValueError) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOTDIR, errno.ELOOP):
        return "it leads through a link or a file"
    return getattr(error, "strerror", None) or str(error)


def _refused(member: Member, why: str) -> KidgloveError:
    return KidgloveError(f"cannot unpack {printable(member.path[:200])} from the archive: {why}")
