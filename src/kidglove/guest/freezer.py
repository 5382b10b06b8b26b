"""Holding every process still while the owner copies their files."""

from __future__ import annotations

import time

from kidglove.guest import processes
from kidglove.guest.lean import signal

_PATIENCE = 5.0  # One that is stuck in the kernel stops only when it comes out.


def freeze() -> list[int]:
    """Returns those to continue, children first: a shell then never sees that its job was stopped."""
    stopped: dict[int, None] = {}
    deadline = time.monotonic() + _PATIENCE
    while (
        moving := [each for each in processes.descendants() if not (each.dead or each.stopped)]
    ) and time.monotonic() < deadline:
        for process in moving:
            processes.send_signal(process.pid, signal.SIGSTOP)
            stopped[process.pid] = None
        time.sleep(0.0005)
    return list(reversed(stopped))


def thaw(stopped: list[int]) -> None:
    for pid in stopped:
        processes.send_signal(pid, signal.SIGCONT)
