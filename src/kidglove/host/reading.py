"""Reading a file that may be anything."""

import os
import stat

MOST = 1 << 20


def read_regular(path: str, *, folder: int | None = None, flags: int = 0) -> bytes | None:
    """At most one byte more than MOST, or None for all but a readable regular file. A FIFO does not block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=folder)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
        return os.read(descriptor, min(status.st_size, MOST) + 1) if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None
    finally:
        os.close(descriptor)
