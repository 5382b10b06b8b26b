"""Deleted files that are still in use. gVisor cannot save them, and ends the sandbox when it is asked to."""

from __future__ import annotations

import os

from kidglove.guest import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MARK = b" (deleted)"
_IN_MEMORY = (b"/dev/", b"/memfd:", b"/SYSV", b"/[aio]")  # These are gVisor's own.


def in_use() -> bytes:
    """Says which process holds which, or is empty."""
    for process in processes.descendants():
        for path in _held_by(process.pid):
            if path.startswith(b"/") and path.endswith(_MARK) and not path.startswith(_IN_MEMORY):
                return b"process %d still uses the deleted %s" % (process.pid, path.removesuffix(_MARK))
    return b""


def _held_by(pid: int) -> Iterator[bytes]:
    folder = b"/proc/%d/" % pid
    try:
        links = [b"cwd", *(b"fd/" + name for name in os.listdir(folder + b"fd"))]
        with open(folder + b"maps", "rb") as maps:
            yield from (line.rstrip(b"\n").split(None, 5)[-1] for line in maps if line.strip())
    except OSError:
        return
    for link in links:
        try:
            yield os.readlink(folder + link)
        except OSError:
            continue
