"""Memory and process limits where no cgroup enforces them."""

from __future__ import annotations

import time

from kidglove.core.posix import signal
from kidglove.guest import processes

# Looks are spaced so that a program filling memory at this rate passes the limit by little.
_BYTES_PER_SECOND = 4 << 30
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_FEW_TASKS = 1024


class Watchdog:
    def __init__(self, memory: int | None, pids: int | None) -> None:
        self._memory = memory
        self._pids = pids
        self._memory_hits = 0
        self._pids_hits = 0
        self._at_pids_limit = False
        self.due = 0.0

    def memory_hits(self) -> int:
        return self._memory_hits

    def pids_hits(self) -> int:
        return self._pids_hits

    def wake(self) -> None:
        """A command is starting."""
        self.due = time.monotonic() + _SHORTEST_PAUSE

    def look(self) -> None:
        started = time.monotonic()
        running = processes.descendants()
        pause = _LONGEST_PAUSE
        if self._memory is not None:
            pause = min(pause, self._check_memory(running, self._memory) / _BYTES_PER_SECOND)
        if self._pids is not None:
            self._check_pids(running, self._pids)
            pause = min(pause, _LONGEST_PAUSE * self._pids / _FEW_TASKS)
        now = time.monotonic()
        self.due = now + max(pause, _SHORTEST_PAUSE, min(4 * (now - started), 1.0))

    def _check_memory(self, running: list[processes.Process], limit: int) -> int:
        """Kill the largest process if the limit is passed, as the kernel would. Return the room left."""
        used = sum(process.resident for process in running)
        if used > limit:
            sizes = {process.pid: _own_memory(process) for process in running}
            used = sum(sizes.values())
            if used > limit:
                processes.send_signal(max(sizes, key=sizes.__getitem__), signal.SIGKILL)
                self._memory_hits += 1
        return limit - used

    def _check_pids(self, running: list[processes.Process], limit: int) -> None:
        tasks = sum(process.threads for process in running)
        # Where an rlimit refuses the fork, all that shows is a full house, less the one that gave up.
        at_limit = tasks >= max(limit - 1, 2)
        if tasks > limit or (at_limit and not self._at_pids_limit):
            self._pids_hits += 1
        self._at_pids_limit = at_limit
        if tasks > limit:
            processes.kill_all(processes.descendants)


def _own_memory(process: processes.Process) -> int:
    """Mapped files are not counted, and pages shared after a fork are counted once."""
    for file, keys in (
        ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")),
        ("status", (b"RssAnon:", b"RssShmem:")),
    ):
        fields = processes.read_proc(process.pid, file).split()
        if all(key in fields for key in keys):
            return sum(int(fields[fields.index(key) + 1]) for key in keys) * 1024
    return process.resident
