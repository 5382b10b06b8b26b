"""Following paths and reading files that a sandbox may have planted, as it may anything in a writable folder."""

import errno
import os
import stat
from collections.abc import Sequence

from kidglove.policy.paths import is_within

_MOST_LINKS = 40

MOST_BYTES_READ = 1 << 20
# These say nothing about the file. To take it for absent would leave a secret unmasked, or a git setting unseen.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def follow(path: str) -> tuple[str, list[str]]:
    """Return the real path, which need not exist, and each link that was passed on the way to it."""
    real, links = "", list[str]()
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            here = f"{real}/{name}"
            try:
                target = os.readlink(here) if len(links) < _MOST_LINKS else None
            except (OSError, ValueError):
                target = None
            if target is None:
                real = here
            else:
                links.append(here)
                real = "" if target.startswith("/") else real
                pending += target.split("/")[::-1]
    return real or "/", links


def leads_into(path: str, folders: Sequence[str]) -> str | None:
    """The first of these folders that holds the path, or a link on the way to it."""
    real, links = follow(path)
    return next((top for top in folders for step in (real, *links) if is_within(step, top)), None)


def trusted_search_path(sandbox_writable: Sequence[str]) -> str:
    """PATH, less the entries in which a sandbox could have put a program."""
    entries = (os.environ.get("PATH") or os.defpath).split(":")
    return ":".join(entry for entry in entries if entry.startswith("/") and not leads_into(entry, sandbox_writable))


def read_regular(path: str, *, folder: int | None = None, flags: int = 0) -> bytes | None:
    """Up to MOST_BYTES_READ and one more, or None for all but a readable regular file. A FIFO does not block."""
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
        return os.read(descriptor, min(status.st_size, MOST_BYTES_READ) + 1) if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None
    finally:
        os.close(descriptor)
