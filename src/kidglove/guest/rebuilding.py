"""Replacing a folder on an overlay with an equal one that lies wholly in the upper layer, and so can be renamed.

This runs in a confined child with the caller's user, groups and capabilities. It goes by descriptor and follows no
link. First every file is copied up where it is, which takes the time and the disk and changes nothing that shows.
Then each folder, deepest first, has its entries moved to a twin that takes its place. So at most one folder is ever
incomplete, briefly, and every file always has a name.
"""

from __future__ import annotations

import errno
import os
import stat
import time

from kidglove.core.linux import mount_table
from kidglove.core.linux.syscall import syscall
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Names = tuple[bytes, ...]

NO_REPLACE, EXCHANGE = 1, 2
# As a rename's unused sixth argument, this keeps the guest from being asked.
UNHEARD = 0x6B676C76
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_HANDLE = os.O_PATH | os.O_DIRECTORY
_DEEPEST = 200
_SWEEPS = 8
_TURN = b"\0kidglove-rebuilding"
_TIMEOUT = 30.0


def prepare(source: bytes, target: bytes, flags: int, heard: float, is_wanted: Callable[[], bool]) -> None:
    """Rebuild what stands in the way of this rename, unless it would fail anyway."""
    ends = [(os.open(os.path.dirname(path), _HANDLE), os.path.basename(path)) for path in (source, target)]
    if {b".", b".."} & {name for _, name in ends} or len({mount_table.mount_of(parent) for parent, _ in ends}) > 1:
        return
    turn = _take_turn(heard + _TIMEOUT, is_wanted)
    places = [mount_table.place_of(*end) for end in ends]
    if places[0].holds(places[1]) or places[1].holds(places[0]) or not _has_room(*ends[1], flags):
        return
    stuck = [end for end in ends[: 2 if flags & EXCHANGE else 1] if _is_stuck(*end)]
    # A guest that joined a sandbox has mounts of its own. Replacing a folder would detach the first guest's from it.
    if stuck and not any(place.holds(point) for point in mount_table.mount_points("self", "1") for place in places):
        for parent, name in stuck:
            _Tree(parent, is_wanted).rebuild(name)
    turn.close()


def _take_turn(deadline: float, is_wanted: Callable[[], bool]) -> socket.socket:
    """Guests that share a sandbox share its abstract sockets, whose names are freed when the holder ends.

    A command can take the name too. So the deadline counts from the call, and a queue of calls waits only once.
    """
    turn = socket.socket(socket.AF_UNIX)
    while True:
        try:
            turn.bind(_TURN)
            return turn
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline or not is_wanted():
                raise
        time.sleep(0.005)


def _has_room(parent: int, name: bytes, flags: int) -> bool:
    if not os.access(b".", os.W_OK | os.X_OK, dir_fd=parent, effective_ids=True):
        return False
    try:
        os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return not flags & EXCHANGE
    if flags:
        return flags == EXCHANGE
    return not _names(os.open(name, _FOLDER, dir_fd=parent))


def _is_stuck(parent: int, name: bytes) -> bool:
    """Ask the kernel, by a rename onto a folder that is not empty. It checks rights and layers before that."""
    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        return False
    obstacle = _spare_name(b"")
    filling = obstacle + b"/" + obstacle
    os.mkdir(obstacle, 0o700, dir_fd=parent)
    try:
        os.symlink(b".", filling, dir_fd=parent)
        try:
            _rename(parent, name, parent, obstacle)
            _rename(parent, obstacle, parent, name, NO_REPLACE)  # Something had emptied the obstacle.
        except OSError as error:
            os.unlink(filling, dir_fd=parent)
            return error.errno == errno.EXDEV
    finally:
        os.rmdir(obstacle, dir_fd=parent)
    return False


class _Tree:
    def __init__(self, parent: int, is_wanted: Callable[[], bool]) -> None:
        self._parent = parent
        self._is_wanted = is_wanted
        # For files with several names: where the first one was found.
        self._first_names: dict[tuple[int, ...], Names] = {}

    def rebuild(self, name: bytes) -> None:
        self._walk(self._parent, (name,), self._copy_up)
        self._walk(self._parent, (name,), None)

    def _walk(self, parent: int, path: Names, on_file: Callable[[int, Names], None] | None) -> None:
        """Without `on_file`, replace each folder."""
        if len(path) > _DEEPEST:
            raise OSError(errno.ELOOP, "too deep")
        folder = os.open(path[-1], _FOLDER, dir_fd=parent)
        before = os.fstat(folder)
        is_closed = not os.access(b".", os.W_OK | os.X_OK, dir_fd=folder, effective_ids=True)
        try:
            if is_closed:
                os.chmod(folder, before.st_mode | stat.S_IRWXU)
            with os.scandir(folder) as listing:
                entries = [(os.fsencode(each.name), each.is_dir(follow_symlinks=False)) for each in listing]
            for name, is_folder in entries:
                if is_folder:
                    self._walk(folder, (*path, name), on_file)
                elif on_file:
                    self._require_caller()
                    on_file(folder, (*path, name))
            if not on_file:
                self._require_caller()
                twin = _replace(parent, path[-1], folder, before)
                os.close(folder)
                folder = twin
        finally:
            if is_closed:
                os.chmod(folder, before.st_mode)
            _set_times(folder, before)
            os.close(folder)

    def _require_caller(self) -> None:
        if not self._is_wanted():
            raise OSError(errno.ESRCH, "the caller has gone")

    def _copy_up(self, folder: int, path: Names) -> None:
        name = path[-1]
        status = os.lstat(name, dir_fd=folder)
        if status.st_nlink > 1:
            first = self._first_names.setdefault(_identity(status), path)
            if first != path and self._link_again(first, folder, name, status):
                return
        try:
            os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=folder, follow_symlinks=False)
        except PermissionError:
            pass  # It is another user's. Moving it will copy it, if that can be done.

    def _link_again(self, first: Names, folder: int, name: bytes, status: os.stat_result) -> bool:
        """Copying up parts a file from its other names."""
        holder, spare = os.dup(self._parent), _spare_name(b"")
        try:
            for step in first[:-1]:
                above, holder = holder, os.open(step, _HANDLE | os.O_NOFOLLOW, dir_fd=holder)
                os.close(above)
            copy = os.lstat(first[-1], dir_fd=holder)
            if os.path.samestat(copy, status) or _identity(copy)[2:] != _identity(status)[2:]:
                return False
            os.link(first[-1], spare, src_dir_fd=holder, dst_dir_fd=folder, follow_symlinks=False)
        except OSError:
            return False
        finally:
            os.close(holder)
        try:
            _rename(folder, spare, folder, name)
        except OSError:
            os.unlink(spare, dir_fd=folder)
            raise
        return True


def _replace(parent: int, name: bytes, folder: int, before: os.stat_result) -> int:
    """Return the twin that now has the folder's name and entries, or put them back and raise."""
    spare = _spare_name(name)
    os.mkdir(spare, 0o700, dir_fd=parent)
    twin = -1
    try:
        twin = os.open(spare, _FOLDER, dir_fd=parent)
        _make_alike(twin, folder, before)
        for sweeps_left in reversed(range(_SWEEPS)):  # Another process may be adding entries.
            for entry in _names(folder):
                _move(entry, folder, twin)
            try:
                _rename(parent, spare, parent, name)
                break
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or not sweeps_left:
                    raise
    except OSError:
        for entry in _names(twin) if twin >= 0 else ():
            try:
                _move(entry, twin, folder)
            except OSError:
                continue  # Its name has been taken, so it stays in the twin.
        os.rmdir(spare, dir_fd=parent)
        raise
    return twin


def _make_alike(twin: int, folder: int, before: os.stat_result) -> None:
    owners = (before.st_uid, before.st_gid)
    if os.fstat(twin)[4:6] != owners:
        os.chown(twin, *owners)
        if os.fstat(twin)[4:6] != owners:  # Where there is one user, that call only pretends.
            raise OSError(errno.EPERM, "the folder is another user's")
    for inherited in os.listxattr(twin):
        if inherited.startswith("system.posix_acl"):
            os.removexattr(twin, inherited)
    for attribute in os.listxattr(folder):
        if not attribute.startswith("security."):  # Labels are the kernel's to give.
            os.setxattr(twin, attribute, os.getxattr(folder, attribute))
    os.chmod(twin, os.fstat(folder).st_mode)


def _move(name: bytes, source: int, target: int) -> None:
    try:
        _rename(source, name, target, name, NO_REPLACE)
    except FileNotFoundError:
        pass  # It was removed meanwhile.
    except PermissionError:  # Only a writable folder can be given another parent.
        folder = os.open(name, _FOLDER, dir_fd=source)
        mode = os.fstat(folder).st_mode
        try:
            os.chmod(folder, mode | stat.S_IWUSR)
            try:
                _rename(source, name, target, name, NO_REPLACE)
            finally:
                os.chmod(folder, mode)
        finally:
            os.close(folder)


def _set_times(folder: int, wanted: os.stat_result) -> None:
    try:
        if os.fstat(folder).st_mtime_ns != wanted.st_mtime_ns:
            os.utime(folder, ns=(wanted.st_atime_ns, wanted.st_mtime_ns))
    except OSError:
        pass  # It is another user's, or has gone.


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def _names(folder: int) -> list[bytes]:
    return [os.fsencode(name) for name in os.listdir(folder)]


def _spare_name(of: bytes) -> bytes:
    return b"%s.kidglove-%s" % (of[:200], os.urandom(6).hex().encode())


def _rename(source_folder: int, source: bytes, target_folder: int, target: bytes, flags: int = 0) -> None:
    syscall("renameat2", source_folder, source, target_folder, target, flags, UNHEARD)
