"""The steps that sandboxes made in a workspace's live folders: where they are kept, and their journal.

A step is a folder with a journal and numbered copies of files. The journal is written ahead of each change, by the
judge and by the supervisor. docs/undo.md describes it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from contextlib import suppress

from kidglove.errors import KidgloveError
from kidglove.host import sessions
from kidglove.policy.layering import UNDO_AGE
from kidglove.policy.paths import parents_of, state_folder
from kidglove.workspace import host_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

VERSION = 1
MOST_STEPS = 1000
COMMAND, UNDO, REDO = "command", "undo", "redo"
CACHES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"))

# The records, and their fields. A state is seven fields.
HEADER = "H"  # version, kind, command, what the supervisor's paths start with, the writer's process
TOUCHED = "T"  # path: nothing was there before the step, or that is recorded already
AGAIN = "G"  # path: it changes once more, so the last AFTER no longer holds
KEPT = "K"  # path, state
MOVED = "M"  # path, state, the path that holds its content from now on, a number for the call
VOID = "V"  # the number of a call that failed
AFTER = "A"  # path, state
LEFT = "L"  # path, where it was to be moved to, outside the live folders
CANCELS = "C"  # in an undo: a step's id, and the paths that were taken back
WHERE = "W"  # in an undo: path, the path that holds its old content now
DONE = "D"  # an undo is whole

_END = b"\0\0"
_CLONE = 0x40049409  # FICLONE


class State:
    """What is at a path. `text` is a link's target, or the name of a file's copy in the step's folder."""

    __slots__ = ("at", "group", "inode", "mode", "modified", "size", "text", "user")

    def __init__(
        self,
        mode: int = 0,
        size: int = 0,
        modified: int = 0,
        inode: int = 0,
        user: int = 0,
        group: int = 0,
        text: str = "",
    ) -> None:
        self.mode, self.size, self.modified, self.inode = mode, size, modified, inode
        self.user, self.group, self.text = user, group, text
        self.at = ""  # For a file with no copy: the path that holds its content after the step.

    @classmethod
    def of(cls, path: str, folder: int | None = None) -> State:
        try:
            found = os.lstat(path, dir_fd=folder)
            text = os.readlink(path, dir_fd=folder) if stat.S_ISLNK(found.st_mode) else ""
        except OSError:
            return cls()
        return cls(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ino, found.st_uid, found.st_gid, text)

    def fields(self, *, is_kept: bool = True) -> tuple[int | str, ...]:
        text = self.text if is_kept or not self.is_file else ""
        return self.mode, self.size, self.modified, self.inode, self.user, self.group, f"={text}"

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def is_like(self, other: State) -> bool:
        if self.is_file:
            return (self.mode, self.size, self.modified) == (other.mode, other.size, other.modified)
        return self.mode == other.mode and (not stat.S_ISLNK(self.mode) or self.text == other.text)


class States(dict[str, State]):
    """What is at each path, as it is first asked for. Beyond a link there is nothing."""

    def __init__(self) -> None:
        self._is_real = {"": True}

    def __missing__(self, path: str) -> State:
        folder = path.rpartition("/")[0]
        if folder not in self._is_real:
            for step in (*reversed(parents_of(folder)), folder):
                if step not in self._is_real:
                    self._is_real[step] = self._is_real[step.rpartition("/")[0]] and State.of(step).is_folder
        state = self[path] = State.of(path) if self._is_real[folder] else State()
        return state


def is_out_of_reach(path: str) -> bool:
    """Behind a folder that may not be searched, where `State.of` finds nothing."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno == errno.EACCES
    return False


def folder_for(workspace: str) -> str:
    return f"{state_folder('steps')}/{sessions.label_for(workspace)}"


class Journal:
    """A new step. It is locked until `unlock`, so that an undo can tell that it is still being written."""

    def __init__(self, workspace: str, kind: str, command: str, prefix: str = "") -> None:
        self.id = os.urandom(4).hex()
        self.folder = f"{folder_for(workspace)}/{time.time_ns():020}-{self.id}"
        self.size = 0  # of its copies
        self._count = 0
        os.makedirs(self.folder, 0o700)
        try:
            self.descriptor = os.open(f"{self.folder}/journal", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError:
            sessions.remove_tree(self.folder)
            raise
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            self.write((HEADER, VERSION, kind, f"={command}", f"={prefix}", os.getpid()))
        except OSError:
            self.remove()
            raise

    def write(self, *records: tuple[int | str, ...]) -> None:
        data = encoded(*records)
        if os.write(self.descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def keep(self, path: str, state: State, *, may_link: bool, is_durable: bool = False) -> None:
        """Give the state a copy of the file. A second name serves for one that is about to lose its only one."""
        self._count += 1
        copy = f"{self.folder}/{self._count}"
        if not (may_link and _link(path, copy, state.inode)):
            copy_file(path, copy, is_durable=is_durable)
        state.text = str(self._count)
        self.size += state.size

    def note_size(self) -> None:
        """In a name beside the step, so that one listing tells what all take up."""
        os.close(os.open(f"{self.folder}.{self.size + os.fstat(self.descriptor).st_size}", os.O_CREAT, 0o600))

    def unlock(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self.descriptor)

    def remove(self) -> None:
        self.close()
        sessions.remove_tree(self.folder)


def _link(path: str, copy: str, inode: int) -> bool:
    try:
        os.link(path, copy, follow_symlinks=False)
    except OSError:
        return False
    if os.lstat(copy).st_ino == inode:
        return True
    os.unlink(copy)
    return False


def copy_file(path: str, copy: str, *, is_durable: bool = False) -> None:
    source = host_files.open_file(path)
    if source is None:
        raise OSError(errno.EACCES, "it cannot be read")
    try:
        with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0) as file:
            pour(source, file.fileno())
            if is_durable:
                os.fdatasync(file.fileno())
    except OSError:
        host_files.remove(copy)
        raise
    finally:
        os.close(source)


def pour(source: int, target: int) -> None:
    try:
        fcntl.ioctl(target, _CLONE, source)
    except OSError:  # The filesystem cannot share their blocks.
        while os.sendfile(target, source, None, 1 << 30):
            pass


def encoded(*records: tuple[int | str, ...]) -> bytes:
    return os.fsencode("".join(["\0".join(map(str, record)) + "\0\0" for record in records]))


def records_in(data: bytes) -> tuple[list[list[str]], int]:
    """Those that are whole, and how many bytes they take."""
    whole = data[: data.rfind(_END) + len(_END)] if _END in data else b""
    return [record.split("\0") for record in os.fsdecode(whole).split("\0\0")[:-1]], len(whole)


class Change:
    def __init__(self, before: State) -> None:
        self.before = before
        self.after: State | None = None  # None if its sandbox was killed, or still has the file open


class StoredStep:
    """`changes` leaves out the paths that ended as they began."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        began, _, self.id = os.path.basename(folder).partition("-")
        self.time = int(began) / 1e9
        self.kind = self.command = self._prefix = ""
        self.left: dict[str, str] = {}
        self.cancels: dict[str, set[str]] = {}
        self.is_done, self.writer = False, 0
        self._all: dict[str, Change] = {}
        self._holders: dict[str, str] = {}  # a path: the one whose old content is there now
        try:
            with open(f"{folder}/journal", "rb") as file:
                records, self.written = records_in(file.read())[0], os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            records, self.written = [], 0.0
        void = {record[1] for record in records if record[0] == VOID}
        for kind, *fields in records:
            try:
                if kind != MOVED or fields[-1] not in void:
                    self._take(kind, fields)
            except (ValueError, IndexError):
                continue  # A full disk cut it short.
        for holder, path in self._holders.items():
            self._all[path].before.at = holder
        self.changes = {path: change for path, change in self._all.items() if not _is_nothing(path, change)}

    def _take(self, kind: str, fields: list[str]) -> None:
        path = fields[0] if fields else ""
        if kind == TOUCHED:
            self._touch(path.removeprefix(self._prefix), State())
        elif kind == AGAIN:
            self._touch(path, State())
        elif kind == AFTER:
            if path in self._all:
                self._all[path].after = _state(fields)
        elif kind == KEPT and path in self._holders:
            self._all[self._holders.pop(path)].before.text = _state(fields).text
            self._touch(path, State())
        elif kind == KEPT:
            self._touch(path, _state(fields))
        elif kind == MOVED:
            state = _state(fields)
            origin = self._holders.pop(path, path if state.is_file and path not in self._all else None)
            self._touch(path, state)
            self._touch(fields[8], State())
            self._holders |= {fields[8]: origin} if origin else {}
        elif kind == LEFT:
            self.left[path] = fields[1]
        elif kind == CANCELS:
            self.cancels[path] = set(fields[1:])
        elif kind == WHERE:
            self._holders[fields[1]] = path
        elif kind == DONE:
            self.is_done = True
        elif kind == HEADER:
            if fields[0] != str(VERSION):
                raise KidgloveError(f"{self.folder} was written by a newer kidglove: upgrade this one")
            self.kind, self.command, self._prefix = fields[1], fields[2][1:], fields[3][1:]
            self.writer = int(fields[4])

    def _touch(self, path: str, before: State) -> None:
        self._all.setdefault(path, Change(before)).after = None

    def copy_of(self, state: State) -> str | None:
        return f"{self.folder}/{state.text}" if state.is_file and state.text and not state.at else None


def ask_to_end(step: str) -> None:
    """If a sandbox is still writing to that step's folder, have it begin another."""
    with suppress(FileNotFoundError), open(f"{step}/journal", "rb") as file:
        for _ in range(100):
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                host_files.create(f"{step}/end")
                time.sleep(0.02)


def _state(fields: list[str]) -> State:
    mode, size, modified, inode, user, group = map(int, fields[1:7])
    return State(mode, size, modified, inode, user, group, fields[7][1:])


def _is_nothing(path: str, change: Change) -> bool:
    after, before = change.after, change.before
    is_same_file = not before.is_file or (after is not None and after.inode == before.inode and before.at in ("", path))
    return after is not None and before.is_like(after) and is_same_file


def is_incidental(path: str) -> bool:
    """Programs write these on their own, even when they only read."""
    return not CACHES.isdisjoint(path.split("/")) or ("/.git/" in path and path.endswith(("/index", ".lock")))


def names_in(folder: str) -> list[str]:
    """Of the steps, oldest first."""
    return sorted(name for name in host_files.names_in(folder) if "." not in name)


def newest_first(workspace: str) -> Iterator[StoredStep]:
    folder = folder_for(workspace)
    return (StoredStep(f"{folder}/{name}") for name in reversed(names_in(folder)))


def trim(folder: str, size: int, age: float) -> int:
    """Remove the oldest steps until the rest are within the bounds. Returns how many."""
    marks = [name for name in host_files.names_in(folder) if "." in name]
    sizes = {step: int(noted) for step, _, noted in (name.partition(".") for name in marks) if noted.isdigit()}
    total, outdated = 0, []
    for count, name in enumerate(reversed(names_in(folder))):
        # One whose client was killed has no size noted.
        total += (
            sizes[name]
            if name in sizes
            else sum(State.of(f"{folder}/{name}/{each}").size for each in host_files.names_in(f"{folder}/{name}"))
        )
        if (count and total > size) or count >= MOST_STEPS or time.time() - int(name.partition("-")[0]) / 1e9 > age:
            outdated.append(name)
    for name in outdated:
        sessions.remove_tree(f"{folder}/{name}")
    for name in (name for name in marks if name.partition(".")[0] in outdated):
        host_files.remove(f"{folder}/{name}")
    return len(outdated)


def collect() -> int:
    """For workspaces that no sandbox has worked in for long. Each states how long its steps are kept."""
    top = state_folder("steps")
    count = 0
    for folder in (f"{top}/{name}" for name in os.listdir(top)):
        ages = [float(name.removesuffix(".age")) for name in host_files.names_in(folder) if name.endswith(".age")]
        count += trim(folder, 1 << 62, max(ages, default=UNDO_AGE))
    return count


def note_age(folder: str, age: float) -> None:
    for name in host_files.names_in(folder):
        if name.endswith(".age") and name != f"{age:.0f}.age":
            host_files.remove(f"{folder}/{name}")
    host_files.create(f"{folder}/{age:.0f}.age")
