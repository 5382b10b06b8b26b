"""Serving the sandbox's view of the files to the VM's kernel, in the FUSE protocol (version 7.31).

QEMU's own 9p and virtiofs cannot be part of a memory snapshot, and Firecracker has neither. This server's state is a
table that can be saved. It trusts nothing in a request, and runs with the rights of a native sandbox's command.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import time
from contextlib import closing

from kidglove.backends.microvm.machine import LARGEST_TRANSFER, REPLY, REQUEST, UNOPENED
from kidglove.backends.microvm.nodes import ROOT, Nodes, checked_name, identity_of
from kidglove.backends.microvm.open_files import OpenFiles, reopen
from kidglove.core.linux.syscall import append, syscall
from kidglove.core.monitor import Monitor
from kidglove.core.wire import record as op
from kidglove.errors import SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from kidglove.backends.microvm.nodes import Node

_ATTRIBUTES = struct.Struct("<3Q3q10I")
_ENTRY = struct.Struct("<4Q2I")
_VALIDITY = struct.Struct("<Q2I")
_OPENED = struct.Struct("<Q2I")
_TRANSFER = struct.Struct("<2Q2IQ2I")  # file, offset, size, its flags, lock owner, the file's flags
_CHANGES = struct.Struct("<I4xQQ8xqq8xII4xI4xII4x")
_LISTED = struct.Struct("<2Q2I")

_FORGET, _OPEN, _OPEN_FOLDER, _INTERRUPT, _FORGET_MANY = 2, 14, 27, 36, 42
_SET_MODE, _SET_USER, _SET_GROUP, _SET_SIZE, _SET_ATIME, _SET_MTIME, _BY_FILE, _ATIME_NOW, _MTIME_NOW = (
    1 << bit for bit in range(9)
)
_KEEP_CACHE, _CACHE_LISTING = 2, 8
_FROM_CACHE = 1  # a write of a mapped page
_SECOND = 10**9
# What only the VM changes, and the host's system folders, may be cached. A live file's name is looked up at each use,
# which brings attributes that need only last for that system call. A live folder's name may last a moment, since
# each request finds the folder afresh, so long as its attributes do not.
_STABLE = 60 * _SECOND
_MOMENT = _SECOND // 50
_OPEN_FLAGS = os.O_ACCMODE | os.O_TRUNC
_EXCHANGE = 2  # among renameat2's flags


class FileServer:
    """With `has_users`, what a user other than 0 creates is given to that user."""

    def __init__(self, view: int, live: Iterable[str], *, has_users: bool = False) -> None:
        self.nodes = Nodes(view, live)
        self.files = OpenFiles()
        self._has_users = has_users
        self._devices: dict[int, int] = {}
        self._reached: list[int] = []
        self._caller = (0, 0)
        self._last_listed: Node | None = None  # of the unopened folders, which share number 0
        self._operations: dict[int, Callable[[Node, bytes], bytes]] = {
            1: self._look_up,
            3: self._get_attributes,
            4: self._set_attributes,
            5: self._read_link,
            6: self._make_symlink,
            8: self._make_node,
            9: self._make_folder,
            10: lambda parent, body: self._remove(parent, body, os.unlink),
            11: lambda parent, body: self._remove(parent, body, os.rmdir),
            12: lambda parent, body: self._rename(parent, body[:8] + bytes(8) + body[8:]),
            13: self._link,
            _OPEN: self._open,
            15: self._read,
            16: self._write,
            17: self._describe_filesystem,
            18: self._release,
            20: self._sync,
            _OPEN_FOLDER: self._open_folder,
            28: self._read_folder,
            29: self._release,
            34: self._check_access,
            35: self._create,
            45: self._rename,
        }

    def answer(self, request: bytes) -> bytes:
        """Empty for the requests that have no reply."""
        _, opcode, unique, number, user, group = REQUEST.unpack_from(request)
        body = request[REQUEST.size :]
        self._caller = user, group
        try:
            if opcode in (_FORGET, _FORGET_MANY, _INTERRUPT):
                self._forget(opcode, number, body)
                return b""
            if opcode not in self._operations or (unique & UNOPENED and opcode in (_OPEN, _OPEN_FOLDER)):
                raise OSError(errno.ENOSYS, "The kernel does without it, and does not ask again.")
            result = self._operations[opcode](self.nodes[number], body)
        except OSError as error:
            return REPLY.pack(REPLY.size, -(error.errno or errno.EIO), unique)
        except (struct.error, ValueError, OverflowError):
            return REPLY.pack(REPLY.size, -errno.EINVAL, unique)
        finally:
            while self._reached:
                os.close(self._reached.pop())
        return REPLY.pack(REPLY.size + len(result), 0, unique) + result

    def _forget(self, opcode: int, number: int, body: bytes) -> None:
        if opcode == _FORGET:
            self.nodes.forget(number, _number(body))
        elif opcode == _FORGET_MANY:
            for each, lookups in struct.iter_unpack("<2Q", body[8:]):
                self.nodes.forget(each, lookups)

    def _reach(self, node: Node) -> int:
        self._reached.append(self.nodes.reach(node))
        if stat.S_IFMT(os.fstat(self._reached[-1]).st_mode) != node.identity[2]:
            raise OSError(errno.ESTALE, "replaced by the host")
        return self._reached[-1]

    def _reach_same(self, node: Node) -> int:
        """The very file that the VM knows, even if it is open and has been removed or replaced."""
        try:
            handle = self._reach(node)
            if node.identity[2] != stat.S_IFDIR and identity_of(os.fstat(handle)) != node.identity:
                raise OSError(errno.ESTALE, "replaced by the host")
        except OSError:
            if not node.files:
                raise
            return node.files[0]
        return handle

    def _attributes(self, status: os.stat_result) -> bytes:
        # The view's filesystems are one to the VM, so their inode numbers are kept apart.
        device = self._devices.setdefault(status.st_dev, len(self._devices) + 1)
        times = [divmod(each, _SECOND) for each in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)]
        return _ATTRIBUTES.pack(
            status.st_ino ^ (device & 0xFF) << 52,
            status.st_size,
            status.st_blocks,
            *(seconds for seconds, _ in times),
            *(fraction for _, fraction in times),
            *(status.st_mode, status.st_nlink, status.st_uid, status.st_gid, 0, status.st_blksize, 0),
        )

    def _entry(self, parent: Node, node: Node, status: os.stat_result) -> bytes:
        if not parent.is_live and (not node.is_live or stat.S_ISDIR(status.st_mode)):
            name_lasts = _STABLE
        else:
            name_lasts = _MOMENT * stat.S_ISDIR(status.st_mode)
        seconds, fractions = zip(divmod(name_lasts, _SECOND), divmod(_validity(node), _SECOND), strict=True)
        return _ENTRY.pack(node.number, 0, *seconds, *fractions) + self._attributes(status)

    def _status(self, node: Node, status: os.stat_result) -> bytes:
        return _VALIDITY.pack(*divmod(_validity(node), _SECOND), 0) + self._attributes(status)

    def _look_up(self, parent: Node, body: bytes) -> bytes:
        name = _name(body)
        folder = self._reach(parent)
        try:
            if parent.places == [(ROOT, b"proc")]:  # The VM has its own, and this one shows the server.
                raise FileNotFoundError(errno.ENOENT, "hidden")
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            if parent.is_live:
                raise
            return _ENTRY.pack(0, 0, _STABLE // _SECOND, 0, 0, 0) + bytes(_ATTRIBUTES.size)
        return self._entry(parent, self.nodes.found(parent, name, status), status)

    def _get_attributes(self, node: Node, _body: bytes) -> bytes:
        return self._status(node, os.fstat(self._reach_same(node)))

    def _set_attributes(self, node: Node, body: bytes) -> bytes:
        which, file, size, atime, mtime, atime_ns, mtime_ns, mode, user, group = _CHANGES.unpack_from(body)
        handle = self.files[file] if which & _BY_FILE else self._reach_same(node)
        path = f"/proc/self/fd/{handle}"  # It stands for that very inode, even for a link.
        if which & (_SET_USER | _SET_GROUP):
            os.chown(path, user if which & _SET_USER else -1, group if which & _SET_GROUP else -1)
        if which & _SET_MODE:
            if node.identity[2] == stat.S_IFLNK:
                raise OSError(errno.EOPNOTSUPP, "a link has no mode")
            os.chmod(path, stat.S_IMODE(mode))
        if which & _SET_SIZE:
            os.truncate(handle if which & _BY_FILE else path, size)
        if which & _ATIME_NOW and which & _MTIME_NOW:
            os.utime(path)
        elif which & (_SET_ATIME | _SET_MTIME):
            before, now = os.fstat(handle), time.time_ns()
            accessed = now if which & _ATIME_NOW else atime * _SECOND + atime_ns
            modified = now if which & _MTIME_NOW else mtime * _SECOND + mtime_ns
            os.utime(
                path,
                ns=(
                    accessed if which & _SET_ATIME else before.st_atime_ns,
                    modified if which & _SET_MTIME else before.st_mtime_ns,
                ),
            )
        status = os.fstat(handle)
        self.nodes.refresh(node, status)
        return self._status(node, status)

    def _read_link(self, node: Node, _body: bytes) -> bytes:
        return os.readlink(b"", dir_fd=self._reach(node))

    def _made(self, parent: Node, folder: int, name: bytes, opened: int | None = None) -> tuple[Node, bytes]:
        """A file that is `opened` is found even if the guard has already moved it aside."""
        if opened is None:
            self._reached.append(opened := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        if self._has_users and self._caller != (0, 0):
            user, group = self._caller
            inherits = os.fstat(folder).st_mode & stat.S_ISGID
            os.chown(f"/proc/self/fd/{opened}", user, -1 if inherits else group)  # that very inode, even a link
        status = os.fstat(opened)
        node = self.nodes.found(parent, name, status, is_new=True)
        return node, self._entry(parent, node, status)

    def _make_symlink(self, parent: Node, body: bytes) -> bytes:
        name, folder = _name(body), self._reach(parent)
        os.symlink(body[len(name) + 1 : -1], name, dir_fd=folder)
        return self._made(parent, folder, name)[1]

    def _make_node(self, parent: Node, body: bytes) -> bytes:
        mode, name, folder = _number(body[:4]), _name(body[16:]), self._reach(parent)
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise OSError(errno.EPERM, "a device")
        os.mknod(name, mode, dir_fd=folder)
        return self._made(parent, folder, name)[1]

    def _make_folder(self, parent: Node, body: bytes) -> bytes:
        name, folder = _name(body[8:]), self._reach(parent)
        os.mkdir(name, stat.S_IMODE(_number(body[:4])), dir_fd=folder)
        return self._made(parent, folder, name)[1]

    def _create(self, parent: Node, body: bytes) -> bytes:
        flags, mode = struct.unpack_from("<2I", body)
        name, folder = _name(body[16:]), self._reach(parent)
        try:
            descriptor = os.open(name, flags & _OPEN_FLAGS | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode), dir_fd=folder)
        except FileExistsError:
            raise OSError(errno.EEXIST if flags & os.O_EXCL else errno.ESTALE, "made by the host") from None
        self._reached.append(descriptor)
        node, entry = self._made(parent, folder, name, descriptor)
        return entry + _OPENED.pack(self.files.add(node, os.dup(descriptor)), 0, 0)

    def _remove(self, parent: Node, body: bytes, remove: Callable[..., None]) -> bytes:
        name = _name(body)
        remove(name, dir_fd=self._reach(parent))
        self.nodes.removed((parent.number, name))
        return b""

    def _rename(self, parent: Node, body: bytes) -> bytes:
        number, flags = struct.unpack_from("<QI", body)
        old = _name(body[16:])
        new = _name(body[17 + len(old) :])
        source, target = self._reach(parent), self._reach(self.nodes[number])
        if flags > _EXCHANGE:
            raise OSError(errno.EINVAL, "a whiteout")
        try:
            syscall("renameat2", source, old, target, new, flags)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # An overlay refuses so for a folder from a lower layer.
            _rebuild(source, old, target, new, flags)
            syscall("renameat2", source, old, target, new, flags)
        self.nodes.renamed((parent.number, old), (number, new), exchange=flags == _EXCHANGE)
        return b""

    def _link(self, parent: Node, body: bytes) -> bytes:
        node, name, folder = self.nodes[_number(body[:8])], _name(body[8:]), self._reach(parent)
        if not node.places:
            raise OSError(errno.ENOENT, "removed")
        old_parent, old_name = node.places[-1]
        source = self._reach(self.nodes[old_parent])
        os.link(old_name, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        self.nodes.linked(node, (parent.number, name))
        self.nodes.refresh(node, status)
        return self._entry(parent, node, status)

    def _open(self, node: Node, body: bytes) -> bytes:
        descriptor = reopen(self._reach_same(node), _number(body[:4]) & _OPEN_FLAGS)
        self.nodes.refresh(node, os.fstat(descriptor))
        return _OPENED.pack(self.files.add(node, descriptor), 0 if node.is_live else _KEEP_CACHE, 0)

    def _read(self, node: Node, body: bytes) -> bytes:
        file, offset, size, *_ = _TRANSFER.unpack_from(body)
        descriptor = self.files[file] if file else self.files.unopened(node, self._reach_same)
        return os.pread(descriptor, min(size, LARGEST_TRANSFER), offset)

    def _write(self, _node: Node, body: bytes) -> bytes:
        file, offset, _, origin, _, flags, _ = _TRANSFER.unpack_from(body)
        appends = flags & os.O_APPEND and not origin & _FROM_CACHE  # The host may have appended too.
        data = memoryview(body)[_TRANSFER.size :]
        written = append(self.files[file], bytes(data)) if appends else os.pwrite(self.files[file], data, offset)
        return struct.pack("<2I", written, 0)

    def _sync(self, _node: Node, body: bytes) -> bytes:
        os.fsync(self.files[_number(body[:8])])
        return b""

    def _release(self, _node: Node, body: bytes) -> bytes:
        self.files.release(_number(body[:8]))
        return b""

    def _check_access(self, node: Node, body: bytes) -> bytes:
        if not os.access(f"/proc/self/fd/{self._reach_same(node)}", _number(body[:4]) & 7):
            raise OSError(errno.EACCES, "denied")
        return b""

    def _describe_filesystem(self, node: Node, _body: bytes) -> bytes:
        room = os.fstatvfs(self._reach_same(node))
        counts = room.f_blocks, room.f_bfree, room.f_bavail, room.f_files, room.f_ffree
        return struct.pack("<5Q3I28x", *counts, room.f_bsize, room.f_namemax, room.f_frsize)

    def _open_to_list(self, node: Node) -> int:
        self._reached.append(os.open(b".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._reach(node)))
        return self._reached[-1]

    def _open_folder(self, node: Node, _body: bytes) -> bytes:
        self._open_to_list(node)
        return _OPENED.pack(self.files.add_listing(), 0 if node.is_live else _KEEP_CACHE | _CACHE_LISTING, 0)

    def _read_folder(self, node: Node, body: bytes) -> bytes:
        number, offset, size, *_ = _TRANSFER.unpack_from(body)
        listings = self.files.listings
        if number not in listings:
            raise OSError(errno.EBADF, "not open")
        if not offset or not listings[number] or (not number and node is not self._last_listed):
            listings[number] = self._list(self._open_to_list(node))
            self._last_listed = self._last_listed if number else node
        chosen = bytearray()
        for entry in listings[number][offset : offset + size // _LISTED.size]:
            if len(chosen) + len(entry) > min(size, LARGEST_TRANSFER):
                break
            chosen += entry
        return bytes(chosen)

    def _list(self, folder: int) -> list[bytes]:
        status = os.fstat(folder)
        device = (self._devices.setdefault(status.st_dev, len(self._devices) + 1) & 0xFF) << 52
        found = [(name, status.st_ino, stat.S_IFDIR) for name in (b".", b"..")]
        with os.scandir(folder) as entries:
            found += [(os.fsencode(entry.name), entry.inode(), _kind(entry)) for entry in entries]
        return [
            _LISTED.pack(inode ^ device, following, len(name), kind >> 12) + name + bytes(-len(name) % 8)
            for following, (name, inode, kind) in enumerate(found, 1)
        ]


def _validity(node: Node) -> int:
    """Of its attributes."""
    return _MOMENT * (node.identity[2] != stat.S_IFDIR) if node.is_live else _STABLE


def _kind(entry: os.DirEntry[str]) -> int:
    """0 tells the reader to ask."""
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0


def _name(field: bytes) -> bytes:
    return checked_name(field.partition(b"\0")[0])


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _rebuild(source: int, old: bytes, target: int, new: bytes, flags: int) -> None:
    """Have the core replace the folder with an equal one that can be renamed."""
    plan = op("take", "source") + op("take", "target") + op("rebuild", "source", old, "target", new, flags)
    try:
        with closing(Monitor.start()) as core:
            core.control.settimeout(None)
            core.run(plan, (source, target))
    except (EOFError, SandboxError):
        pass  # The rename then fails as it did before.
