"""Holding every process still while the owner copies their files."""

from __future__ import annotations

import time

from kidglove.core.posix import signal
from kidglove.guest import processes

_TIMEOUT = 5.0  # One that is stuck in the kernel stops only when it comes out.
# A parent inside vfork cannot stop until its child has gone on. So for this long, children wait for their parents.
_PARENTS_FIRST = 0.5


def freeze() -> list[int]:
    """Returns those to continue, children first: a shell then never sees that its job was stopped."""
    stopped: dict[int, None] = {}
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _TIMEOUT:
        moving = {each.pid: each.parent for each in processes.descendants() if not (each.dead or each.stopped)}
        if not moving:
            break
        for pid, parent in moving.items():
            if parent not in moving or waited > _PARENTS_FIRST:
                processes.send_signal(pid, signal.SIGSTOP)
                stopped[pid] = None
        time.sleep(0.0005)
    return list(reversed(stopped))


def thaw(stopped: list[int]) -> None:
    for pid in stopped:
        processes.send_signal(pid, signal.SIGCONT)
