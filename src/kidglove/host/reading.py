"""Reading a file that may be anything."""

import errno
import os
import stat

MOST = 1 << 20
# These say nothing about the file. To take it for absent would leave a secret unmasked, or a git setting unseen.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def read_regular(path: str, *, folder: int | None = None, flags: int = 0) -> bytes | None:
    """At most one byte more than MOST, or None for all but a readable regular file. A FIFO does not block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=folder)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return None
    try:
        status = os.fstat(descriptor)
        return os.read(descriptor, min(status.st_size, MOST) + 1) if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None
    finally:
        os.close(descriptor)
