"""Reading and writing single files. The guest does it, with a command's rights and no more."""

from __future__ import annotations

import errno
import os

from kidglove.api import requests
from kidglove.api.exchange import Lost, error_from, whole_input
from kidglove.errors import SandboxError
from kidglove.guest import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.api.core import Core

MOST_READ = 1 << 30
# A command can stop the process that serves the transfer.
_PATIENCE = 120.0


def read(core: Core, path: requests.Path) -> bytes:
    return _transfer(core, path, None)


def write(core: Core, path: requests.Path, content: bytes | str) -> None:
    hits = core.disk.hits if core.disk else 0
    try:
        _transfer(core, path, requests.data(content))
    except SandboxError:  # The disk watchdog may have cut it off.
        if core.has_ended or not _disk_was_hit(core, hits):
            raise
    except OSError:
        _disk_was_hit(core, hits)
        raise
    if _disk_was_hit(core, hits):
        raise OSError(errno.ENOSPC, "the sandbox's disk limit is passed", os.fspath(path))


def _disk_was_hit(core: Core, hits_before: int) -> bool:
    """Measuring now keeps the next command from being killed for what this write did."""
    if core.disk is None:
        return False
    core.disk.check()
    return core.disk.hits > hits_before


def _transfer(core: Core, path: requests.Path, content: bytes | None) -> bytes:
    name = requests.encoded(path, "the path")
    core.before_command()
    try:
        data = _converse(core, name, content)
    except (Lost, protocol.ProtocolError) as error:
        raise core.explain(Lost(f"the transfer of {os.fspath(path)!r} was cut off: {error}")) from None
    finally:
        moved = core.after_transfer()
    written = os.path.normpath(os.path.join(core.workspace, path))
    for denial in moved if content is not None else ():
        if f"{written}/".startswith(f"{denial.target}/"):
            raise PermissionError(errno.EACCES, str(denial), os.fspath(path))
    return data


def _converse(core: Core, name: bytes, content: bytes | None) -> bytes:
    received = bytearray()
    with core.open(op="read" if content is None else "write", path=name, cwd=os.fsencode(core.workspace)) as exchange:
        while True:
            for kind, payload in exchange.receive(_PATIENCE):
                if kind == protocol.DONE:
                    return bytes(received)
                if kind == protocol.FAILED:
                    raise error_from(payload, os.fsdecode(name))
                if kind == protocol.STARTED:
                    exchange.queue(whole_input(content or b""))
                received += payload
                if len(received) > MOST_READ:
                    raise OSError(errno.EFBIG, "over 1 GiB: stream it with start(['cat', path])", os.fsdecode(name))
