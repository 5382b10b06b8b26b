"""Finding and ending the processes beneath this one."""

from __future__ import annotations

import os
import resource
import time

from kidglove.core.posix import IS_LINUX, signal
from kidglove.guest import groups

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A daemon leaves its parent, group and session behind, but keeps its resource limits. Linux has ignored this
# one since 2.4.25, so its value is free to say which command a process came from.
_RLIMIT_LOCKS = 10
# A persistent shell numbers its calls in the same way, in the limit on resident memory, ignored since 2.4.30.
FIRST_CALL_MARK = 1 << 40  # in KiB, as `ulimit -m` takes it
_SOFT_LIMIT_COLUMN = 26
_NOTHING_KNOWN = b") R" + b" 0" * 50
_PAGE = resource.getpagesize()


class _Marks:
    limit = _RLIMIT_LOCKS
    first = 1 << 40


marks = _Marks()


class Process:
    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()
        self.pid = pid
        self.parent = int(fields[1])
        self.group = int(fields[2])
        self.session = int(fields[3])
        self.ticks = sum(map(int, fields[11:15]))  # with those of the children that it has reaped
        self.threads = int(fields[17])
        self.resident = int(fields[21]) * _PAGE
        self.stopped = fields[0] in b"Tt"
        # A process whose first thread has ended shows as a zombie while the others run on.
        self.dead = fields[0] in b"ZX" and self.threads <= 1


def descendants() -> list[Process]:
    """Parents come before their children."""
    if not IS_LINUX:
        return [Process(target, _NOTHING_KNOWN) for target in groups.targets()]
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := read_proc(name, "stat")):
            process = Process(int(name), stat)
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def usage() -> tuple[int, int]:
    """The processor time of all commands so far, in hundredths of a second, and the bytes that they have resident."""
    running, own = descendants(), os.times()
    ended = round(100 * (own.children_user + own.children_system))
    return ended + sum(each.ticks for each in running), sum(each.resident for each in running)


def read_proc(pid: int | str, name: str) -> bytes:
    """Empty if the process has gone or will not tell."""
    try:
        file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except OSError:
        return b""


def mark_next_child(command: int) -> None:
    if IS_LINUX and resource.getrlimit(marks.limit)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(marks.limit, (marks.first + command, resource.RLIM_INFINITY))


def renew_marks() -> None:
    """A new owner numbers its commands afresh, and must not be taken to mean those of the last."""
    marks.first += 1 << 40


def of_command(command: int, leader: int | None) -> list[Process]:
    if not IS_LINUX:
        return [Process(target, _NOTHING_KNOWN) for target in groups.targets(command)]
    found: dict[int, Process] = {}
    for process in descendants():
        if process.session == leader or process.parent in found or _mark(process.pid) == command:
            found[process.pid] = process
    return list(found.values())


def all_but(leaders: list[int]) -> list[Process]:
    """Also left out: the unbroken line of a leader's children that run its own program, as a browser's do."""
    programs = {pid: _program(pid) for pid in leaders}
    others = []
    for process in descendants():
        program = programs.get(process.parent)
        if program and _program(process.pid) == program:
            programs[process.pid] = program
        elif process.pid not in programs:
            others.append(process)
    return others


def _program(pid: int) -> tuple[int, int] | None:
    try:
        status = os.stat(f"/proc/{pid}/exe")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def of_call(command: int, shell: int | None, call: int) -> list[Process]:
    """What a persistent shell has started for one call, without the shell or its earlier jobs."""
    found: dict[int, Process] = {}
    for process in of_command(command, shell):
        origin = ((_soft_limit(process.pid, resource.RLIMIT_RSS) or 0) >> 10) - FIRST_CALL_MARK
        # A command may have set that limit for its own reasons. A child of the shell with no mark is not spared.
        is_unmarked = process.parent == shell and not 0 < origin <= call
        if process.pid != shell and (origin == call or is_unmarked or process.parent in found):
            found[process.pid] = process
    return list(found.values())


def _mark(pid: int) -> int | None:
    limit = _soft_limit(pid, marks.limit)
    return None if limit is None else limit - marks.first


def _soft_limit(pid: int, which: int) -> int | None:
    try:
        return resource.prlimit(pid, which)[0]
    except PermissionError:  # It is another user's.
        rows = read_proc(pid, "limits").splitlines()[1:]
        soft = rows[which][_SOFT_LIMIT_COLUMN:].split()[0] if which < len(rows) else b""
        return int(soft) if soft.isdigit() else None
    except OSError:
        return None


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def kill_all(find: Callable[[], list[Process]]) -> None:
    """Stop them all first: while a fork bomb runs, each one killed makes room for another."""
    if not IS_LINUX:  # A whole group dies at once.
        for process in find():
            send_signal(process.pid, signal.SIGKILL)
        return
    stopped: set[int] = set()
    while fresh := {process.pid for process in find() if not process.dead} - stopped:
        for pid in fresh:
            send_signal(pid, signal.SIGSTOP)
        stopped |= fresh
    # Wait until they are gone, so that their ports and locks are free. One stuck in the kernel may take longer.
    deadline = time.monotonic() + 2
    while stopped and time.monotonic() < deadline:
        stopped = {p.pid for p in find() if not p.dead and send_signal(p.pid, signal.SIGKILL)}
        if stopped:
            time.sleep(0.001)
