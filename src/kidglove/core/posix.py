"""`signal` and `socket` without their enum wrappers, which take longer to import than a sandbox to start.

Also the few calls that differ on macOS.
"""

import _socket as socket
import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

__all__ = ["IS_LINUX", "NO_SIGNAL", "close_from", "enlarge", "pipe_without_waits", "signal", "socket"]

IS_LINUX = sys.platform == "linux"
NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)


def close_from(first: int) -> None:
    """On macOS, or built against an old C library, `os.closerange` would try two billion numbers one at a time."""
    from kidglove.core.linux.syscall import syscall

    try:
        syscall("close_range", first, 2**31 - 1, 0)
    except OSError:
        os.closerange(first, 1 + max(map(int, os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd"))))


def pipe_without_waits() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def enlarge(pipe: int) -> None:
    """Fewer, larger moves for a command with much to say. The kernel may refuse past a per-user quota."""
    try:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    except (OSError, AttributeError):  # Only Linux has it.
        pass
