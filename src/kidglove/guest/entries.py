"""Looking at and changing files for the owner, where the image may have no program that could.

Like `files.py`, this runs in a confined child with the request's stream as descriptors 0 and 1. An entry is
reported as FIELDS fields, each ended by a NUL: see `Reporter.report`.
"""

from __future__ import annotations

import errno
import os
import stat

from kidglove.core import protocol
from kidglove.guest import changes, files, spawn, tunnel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO

FIELDS = 10
_LABEL = "user.kidglove.label."
_LARGEST_ACCOUNT_FILE = 1 << 22
_CHUNK = 1 << 20


def serve(request: dict[str, Any]) -> None:
    os.set_blocking(0, True)
    with open(1, "wb", closefd=False) as replies:
        try:
            if request["account"]:
                spawn.become(request["account"])
            _ACTIONS[request["action"]](request, Reporter(replies))
            replies.write(protocol.frame(protocol.DONE))
        except OSError as error:
            replies.write(protocol.failed(error))


class Reporter:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._names: dict[str, dict[bytes, bytes]] = {}

    def send(self, kind: int, payload: bytes = b"") -> None:
        self._replies.write(protocol.frame(kind, payload))
        self._replies.flush()

    def report(self, path: bytes, change: bytes = b"") -> None:
        """Change, path, mode, the mode that a link leads to, size, time, owner, group, link, labels."""
        try:
            status = os.lstat(path)
        except OSError:
            if not change:
                raise
            fields = [b"0", b"0", b"0", b"0", b"", b"", b"", b""]
        else:
            is_link = stat.S_ISLNK(status.st_mode)
            numbers = (status.st_mode, _mode_behind(path) if is_link else 0, status.st_size, status.st_mtime_ns)
            fields = [b"%d" % number for number in numbers]
            fields += [self._name("/etc/passwd", status.st_uid), self._name("/etc/group", status.st_gid)]
            fields += [os.readlink(path), b""] if is_link else [b"", _labels(path)]
        self._replies.write(protocol.frame(protocol.STDOUT, b"\0".join([change, path, *fields, b""])))

    def flush(self) -> None:
        self._replies.flush()

    def _name(self, file: str, number: int) -> bytes:
        if file not in self._names:
            try:
                with open(files.open_regular(file.encode(), os.O_RDONLY), "rb") as source:
                    rows = [line.split(b":") for line in source.read(_LARGEST_ACCOUNT_FILE).splitlines()]
            except OSError:
                rows = []
            self._names[file] = {row[2]: row[0][:256] for row in reversed(rows) if len(row) > 2 and b"\0" not in row[0]}
        return self._names[file].get(b"%d" % number, b"%d" % number)


def _mode_behind(link: bytes) -> int:
    try:
        return os.stat(link).st_mode
    except OSError:
        return 0


def _label_names(file: bytes | int) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if name.startswith(_LABEL)]
    except OSError:
        return []


def _labels(path: bytes) -> bytes:
    """As lines of NAME=VALUE."""
    try:
        lines = [os.fsencode(name[len(_LABEL) :]) + b"=" + os.getxattr(path, name) for name in _label_names(path)]
    except OSError:
        return b""
    return b"\n".join(line for line in lines if b"\0" not in line and b"\n" not in line)[: 1 << 16]


def _read(request: dict[str, Any], reporter: Reporter) -> None:
    with open(files.open_regular(request["path"], os.O_RDONLY), "rb", buffering=0) as source:
        reporter.send(protocol.STARTED)
        while data := source.read(_CHUNK):
            reporter.send(protocol.STDOUT, data)


def _write(request: dict[str, Any], reporter: Reporter) -> None:
    target = files.create(request["path"])
    for name in _label_names(target):
        os.removexattr(target, name)
    for name, value in request["labels"].items():
        os.setxattr(target, _LABEL + name, value.encode())
    reporter.send(protocol.STARTED)
    files.receive_into(target)


def _list(request: dict[str, Any], reporter: Reporter) -> None:
    def contents(folder: bytes, depth: int) -> list[tuple[bytes, int]]:
        return [(os.path.join(folder, name), depth) for name in sorted(os.listdir(folder), reverse=True)]

    pending = contents(request["path"], 1)
    while pending:
        path, depth = pending.pop()
        try:
            reporter.report(path)
            if depth < request["depth"] and stat.S_ISDIR(os.lstat(path).st_mode):
                pending += contents(path, depth + 1)
        except (FileNotFoundError, PermissionError):
            continue


def _make_folder(request: dict[str, Any], reporter: Reporter) -> None:
    path = request["path"]
    if os.path.lexists(path) and not os.path.isdir(path):
        raise OSError(errno.ENOTDIR, "something else has that name")
    os.makedirs(path)
    reporter.report(path)


def _make_home(request: dict[str, Any], _reporter: Reporter) -> None:
    """Make the folder if need be, and give all that is in it to `owner`."""
    os.makedirs(request["path"], exist_ok=True)
    pending = [request["path"]] if request["owner"] else []
    while pending:
        os.lchown(path := pending.pop(), *request["owner"])
        if stat.S_ISDIR(os.lstat(path).st_mode):
            pending += [os.path.join(path, name) for name in os.listdir(path)]


def _move(request: dict[str, Any], reporter: Reporter) -> None:
    source, destination = request["path"], request["destination"]
    os.lstat(source)
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across(source, destination)
    reporter.report(destination)


def _move_across(source: bytes, destination: bytes) -> None:
    """/tmp and the home are different file systems. The source goes only once its copy is in place."""
    if (os.path.realpath(destination) + b"/").startswith(os.path.realpath(source) + b"/"):
        raise OSError(errno.EINVAL, "a folder cannot be moved into itself")
    if not os.access(os.path.dirname(source), os.W_OK):
        raise OSError(errno.EACCES, "the source cannot be removed")
    draft = os.path.join(os.path.dirname(destination), b".moving-" + os.urandom(6).hex().encode())
    try:
        _copy_tree(source, draft)
        os.rename(draft, destination)
    finally:
        _remove_tree(draft)
    _remove_tree(source)


def _copy_tree(top: bytes, copy: bytes) -> None:
    pending, made = [(top, copy)], []
    while pending:
        source, target = pending.pop()
        status = os.lstat(source)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
            continue
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target, 0o700)
            pending += [(source + b"/" + name, target + b"/" + name) for name in os.listdir(source)]
        else:
            with open(files.open_regular(source, os.O_RDONLY), "rb") as old, open(target, "xb") as new:
                while data := old.read(_CHUNK):
                    new.write(data)
            for name in _label_names(source):
                os.setxattr(target, name, os.getxattr(source, name))
        made.append((target, status))
    for target, status in reversed(made):
        os.chmod(target, status.st_mode & 0o1777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _remove_tree(top: bytes) -> None:
    pending, folders = [top], []
    while pending:
        path = pending.pop()
        try:
            if stat.S_ISDIR(os.lstat(path).st_mode):
                folders.append(path)
                pending += [os.path.join(path, name) for name in os.listdir(path)]
            else:
                os.unlink(path)
        except FileNotFoundError:
            continue
    for folder in reversed(folders):
        os.rmdir(folder)


_ACTIONS: dict[str, Callable[[dict[str, Any], Reporter], None]] = {
    "read": _read,
    "write": _write,
    "stat": lambda request, reporter: reporter.report(request["path"]),
    "list": _list,
    "make_folder": _make_folder,
    "make_home": _make_home,
    "move": _move,
    "remove": lambda request, _: _remove_tree(request["path"]),
    "watch": changes.watch,
    "dial": tunnel.dial,
}
