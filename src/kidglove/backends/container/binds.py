"""A plan's mounts, in the one form that an engine takes: paths of the host, bound when it starts.

An engine goes by name and follows links, with more rights than ours. So each source is opened here first, and
init checks that every target is that very file before it runs a command.
"""

from __future__ import annotations

import errno
import os
import stat

from kidglove.core.linux import mount_table, mounts
from kidglove.core.plan import FILE, HOST, LINK, LOCK, MASK, PIN, SCRATCH, SKELETON, UNLOCK, Mount
from kidglove.errors import SandboxError
from kidglove.policy.paths import is_within
from kidglove.record import Record
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.core.plan import ProtectiveMount

_SHADOWS = "/run/kidglove/pins"
_MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_LONGEST_PATH = 3500  # The engine puts its own folder in front.
_MOST_BINDS = 2000


class Bind(Record):
    target: str
    source: str
    writable: bool
    handle: int  # Holding it keeps the inode's number from being used again.

    def flag(self) -> str:
        """Both engines read the value as one record of CSV."""
        fields = ["type=bind", f"source={self.source}", f"target={self.target}", *["readonly"] * (not self.writable)]
        return "--mount=" + ",".join('"' + field.replace('"', '""') + '"' for field in fields)


class Binds:
    """What `native` keeps in memory is kept in `backing`, an empty folder of the host."""

    def __init__(self, backing: str) -> None:
        self._backing = os.path.realpath(backing)
        self._serial = 0
        self._binds: dict[str, Bind] = {}
        self._handles: list[int] = []
        self._placed: dict[tuple[str, str], tuple[int, bytes | None]] = {}  # (kind, path): (handle, content)
        self._shares: dict[str, Bind] = {}  # as they are without protective mounts
        self._shadows: dict[str, str] = {}
        self.root = self._new(None, 0o755)
        self.root_links: tuple[tuple[str, str], ...] = ()
        self._bind("/", self.root, writable=False)

    def build(self, plan: Sequence[Mount], protective_mounts: Sequence[ProtectiveMount]) -> None:
        # An engine brings its own devices and terminals, and would show all of /sys.
        own = [Mount(SKELETON, "/sys"), Mount(SKELETON, "/run/kidglove")]
        for mount in sorted((*own, *plan), key=lambda mount: mount.target):
            if mount.kind == SCRATCH or not is_within(mount.target, "/dev") or mount.target.startswith("/dev/shm/"):
                self._add(mount)
        for needed in ("/sys/fs/cgroup", _SHADOWS):
            os.close(self._make_target(needed, folder=True))
        self._shares = dict(self._binds)
        for protection in sorted(protective_mounts, key=lambda protection: (protection.path, protection.kind != MASK)):
            self._protect(protection)
        os.chmod(self._source_of(_SHADOWS), 0)
        self._close_submounts()
        if len(self._binds) > _MOST_BINDS:
            raise SandboxError(f"over {_MOST_BINDS:,} paths need a mask or a lock: use the `container` back end")

    def flags(self) -> list[str]:
        return [bind.flag() for target, bind in sorted(self._binds.items()) if target != "/"]

    def expected(self) -> tuple[tuple[bytes, int, int, bool], ...]:
        """(target, device, inode, writable), for init."""
        found = ((bind, os.fstat(bind.handle)) for target, bind in self._binds.items() if target != "/")
        return tuple((os.fsencode(bind.target), each.st_dev, each.st_ino, bind.writable) for bind, each in found)

    def keep(self, protective_mounts: Sequence[ProtectiveMount]) -> None:
        """Raises SandboxError unless all are in place. A mount falls off when the host replaces its file."""
        for protection in protective_mounts:
            if (handle := self._open(protection)) is None:
                continue
            before, content = self._placed.get((protection.kind, protection.path), (None, None))
            try:
                status, is_same = os.fstat(handle), before is not None and _is_same_entry(before, handle)
            finally:
                os.close(handle)
            if before is not None and is_same and (content is None) == (protection.content is None):
                if protection.content is not None and content != protection.content:
                    with open(self._binds[protection.path].source, "wb") as stand_in:
                        stand_in.write(protection.content)
                    self._placed[protection.kind, protection.path] = before, protection.content
            elif not self._is_needless(protection, status, self._shares):
                raise SandboxError(
                    f"{printable(protection.path)} is new or was replaced, and an engine cannot protect it in a running"
                    " container: start a new sandbox"
                )

    def close(self) -> None:
        while self._handles:
            os.close(self._handles.pop())

    def _add(self, mount: Mount) -> None:
        if mount.kind == LINK:
            self._add_link(mount)
            return
        if mount.kind == HOST:
            source = mount.source
        else:
            is_common = mount.target.endswith(("/tmp", "/shm"))
            source = self._new(mount.content, 0o644) if mount.kind == FILE else self._new(None, 0o755)
            if mount.kind == SCRATCH and is_common:
                os.chmod(source, 0o1777)
        if mount.create:
            os.close(self._make_target(mount.target, folder=os.path.isdir(source)))
        self._bind(mount.target, source, writable=mount.writable)

    def _add_link(self, mount: Mount) -> None:
        folder, name = os.path.split(mount.target)
        parent = self._make_target(folder, folder=True)
        try:
            os.symlink(mount.source, name, dir_fd=parent)
        except FileExistsError:
            pass  # A kept home has it from an earlier run.
        finally:
            os.close(parent)
        if _holding(mount.target, self._binds).target == "/":
            self.root_links += ((mount.target, mount.source),)

    def _make_target(self, path: str, *, folder: bool) -> int:
        """An engine would make it as root, and through any link that an earlier sandbox left in its kept home."""
        outer = _holding(path, self._binds)
        names = [name for name in path[len(outer.target) :].split("/") if name]
        handle = os.dup(outer.handle)
        for depth, name in enumerate(names, 1):
            parent = handle
            try:
                handle = _make_entry(parent, name, folder=folder or depth < len(names))
            finally:
                os.close(parent)
        return handle

    def _protect(self, protection: ProtectiveMount) -> None:
        if (handle := self._open(protection)) is None:
            return
        self._handles.append(handle)
        path, status = protection.path, os.fstat(handle)
        is_masked = (MASK, path) in self._placed
        self._placed[protection.kind, path] = handle, protection.content
        if (is_masked and protection.kind != MASK) or self._is_needless(protection, status, self._binds):
            return
        if stat.S_ISLNK(status.st_mode):
            raise SandboxError(
                f"{printable(path)} must be protected, and an engine cannot mount on a link: replace it with what it"
                " leads to, or use the `container` back end"
            )
        if protection.kind == MASK:
            shown = None if stat.S_ISDIR(status.st_mode) else protection.content or b""
            self._bind(path, self._new(shown, 0 if protection.content is None else 0o644), writable=False)
        else:
            target = self._in_shadow(path) if protection.kind == PIN else path
            self._bind(target, self._source_of(path), writable=protection.kind == UNLOCK, handle=handle)

    @staticmethod
    def _is_needless(protection: ProtectiveMount, status: os.stat_result, binds: dict[str, Bind]) -> bool:
        """What is read-only needs no lock or pin. What a hidden link leads to has a mask of its own."""
        only_holds = protection.kind in (LOCK, PIN) or stat.S_ISLNK(status.st_mode)
        return only_holds and not _holding(protection.path, binds).writable

    def _in_shadow(self, path: str) -> str:
        """Pins go on a second mount of the share, as in core/filesystem.py. It lies in a folder closed to all."""
        share = _holding(path, self._shares)
        if share.target not in self._shadows:
            shadow = self._shadows[share.target] = f"{_SHADOWS}/{len(self._shadows)}"
            os.close(self._make_target(shadow, folder=True))
            self._bind(shadow, share.source, writable=False, handle=share.handle)
        return self._shadows[share.target] + path[len(share.target) :]

    def _close_submounts(self) -> None:
        """An engine makes only the top of a tree read-only."""
        points = mount_table.own_points()
        for bind in [each for each in self._binds.values() if not (each.writable or is_within(each.target, _SHADOWS))]:
            for point in (each for each in points if each.startswith(f"{bind.source}/")):
                target = bind.target + point[len(bind.source) :]
                if _holding(target, self._binds) == bind and os.path.exists(point):
                    self._bind(target, point, writable=False)

    def _open(self, protection: ProtectiveMount) -> int | None:
        """None if it has gone, which the client's watcher hears of."""
        share = _holding(protection.path, self._shares)
        beneath = protection.path[len(share.target) :].lstrip("/")
        try:
            return mounts.open_beneath(share.handle, beneath) if beneath else os.dup(share.handle)
        except OSError as error:
            if error.errno in _MOVED:
                return None
            raise

    def _source_of(self, path: str) -> str:
        share = _holding(path, self._shares)
        return share.source + path[len(share.target) :]

    def _bind(self, target: str, source: str, *, writable: bool, handle: int | None = None) -> None:
        for path in (target, source):
            _check_spelling(path)
        if handle is None:
            self._handles.append(handle := mounts.open_exact(source))
        self._binds[target] = Bind(target, source, writable, handle)

    def _new(self, content: bytes | None, mode: int) -> str:
        """A file, or without content a folder."""
        self._serial += 1
        path = f"{self._backing}/{self._serial}"
        if content is None:
            os.mkdir(path)
        else:
            with open(path, "xb") as file:
                file.write(content)
        os.chmod(path, mode)
        return path


def _holding(path: str, binds: dict[str, Bind]) -> Bind:
    while path and path not in binds:
        path = path.rpartition("/")[0]
    return binds[path or "/"]


def _is_same_entry(held: int, fresh: int) -> bool:
    """A file that was unlinked and linked again has lost its mount too. The old handle's name then says "deleted"."""
    names = {os.readlink(f"/proc/self/fd/{handle}") for handle in (held, fresh)}
    return len(names) == 1 and os.path.sameopenfile(held, fresh)


def _check_spelling(path: str) -> None:
    """An engine passes paths on as JSON, and its reader of CSV drops a carriage return."""
    is_unicode = not any("\ud800" <= char <= "\udfff" for char in path)
    if not is_unicode or "\r\n" in path or len(os.fsencode(path)) > _LONGEST_PATH:
        raise SandboxError(
            f"an engine cannot be given the path {printable(path[:300])}, which is too long or is not plain UTF-8:"
            " rename it, or use the `container` back end"
        )


def _make_entry(parent: int, name: str, *, folder: bool) -> int:
    for _ in range(3):
        try:
            if folder:
                os.mkdir(name, 0o755, dir_fd=parent)
            else:
                os.mknod(name, stat.S_IFREG | 0o644, dir_fd=parent)
        except FileExistsError:
            pass
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        mode = os.fstat(handle).st_mode
        if stat.S_ISDIR(mode) if folder else stat.S_ISREG(mode):
            if folder and ~mode & stat.S_IRWXU and not os.fstatvfs(handle).f_flag & os.ST_RDONLY:
                os.chmod(f"/proc/self/fd/{handle}", 0o755)  # An earlier sandbox closed it, in its kept home.
            return handle
        # An earlier sandbox left something else, perhaps a link, in its kept home.
        os.close(handle)
        os.rename(name, f"{name}.{os.urandom(4).hex()}.displaced", src_dir_fd=parent, dst_dir_fd=parent)
    raise OSError(0, f"{name} keeps being replaced")
