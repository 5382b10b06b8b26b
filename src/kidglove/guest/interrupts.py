"""Ctrl-C, for a gVisor whose terminals pass it on as a letter and do not say which job is in the foreground."""

from __future__ import annotations

import termios

from kidglove.core.posix import signal
from kidglove.guest import processes


def deliver(typed: bytes, terminal: int, session: int) -> bytes:
    """Interrupt the newest job if `typed` asks for that, and return what is left to be read."""
    *_, flags, _, _, keys = termios.tcgetattr(terminal)
    key = keys[termios.VINTR]
    if not flags & termios.ISIG or key == b"\0" or key not in typed:
        return typed
    jobs = {each.group for each in processes.descendants() if each.session == session and not each.dead}
    # Out of line mode, it may be a shell at its prompt, whose jobs are all in the background.
    if not jobs or (len(jobs) > 1 and not flags & termios.ICANON):
        return typed
    processes.send_signal(-max(jobs), signal.SIGINT)
    return typed.rpartition(key)[2]
