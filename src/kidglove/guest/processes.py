"""Finding and ending the processes beneath this one."""

from __future__ import annotations

import os
import resource
import time

from kidglove.guest.lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A daemon leaves its parent, group and session behind, but keeps its resource limits. Linux has ignored this
# one since 2.4.25, so its value is free to say which command a process came from.
_RLIMIT_LOCKS = 10
_FIRST_MARK = 1 << 40
# A persistent shell numbers its calls in the same way, in the limit on resident memory, ignored since 2.4.30.
FIRST_CALL_MARK = 1 << 40  # in KiB, as `ulimit -m` takes it
_SOFT_LIMIT_COLUMN = 26
_PAGE = resource.getpagesize()


class Process:
    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()
        self.pid = pid
        self.parent = int(fields[1])
        self.session = int(fields[3])
        self.threads = int(fields[17])
        self.resident = int(fields[21]) * _PAGE
        self.stopped = fields[0] in b"Tt"
        # A process whose first thread has ended shows as a zombie while the others run on.
        self.dead = fields[0] in b"ZX" and self.threads <= 1


def descendants() -> list[Process]:
    """Parents come before their children."""
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := read_proc(name, "stat")):
            process = Process(int(name), stat)
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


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
    if resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (_FIRST_MARK + command, resource.RLIM_INFINITY))


def of_command(command: int, leader: int | None) -> list[Process]:
    found: dict[int, Process] = {}
    for process in descendants():
        if process.session == leader or process.parent in found or _mark(process.pid) == command:
            found[process.pid] = process
    return list(found.values())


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
    limit = _soft_limit(pid, _RLIMIT_LOCKS)
    return None if limit is None else limit - _FIRST_MARK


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
