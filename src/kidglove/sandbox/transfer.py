"""Reading and writing single files. The guest does it, with a command's rights and no more."""

from __future__ import annotations

import errno
import os

from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.sandbox import requests
from kidglove.sandbox.exchange import Lost, error_from, whole_input

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.sandbox.accounts import Account
    from kidglove.sandbox.wing import Wing

MOST_READ = 1 << 30
# A command can stop the process that serves the transfer.
_TIMEOUT = 120.0


def read(wing: Wing, path: requests.Path, most: int | None = None, *, account: Account | None = None) -> bytes:
    return _transfer(wing, path, None, account, most)


def write(wing: Wing, path: requests.Path, content: bytes | str, *, account: Account | None = None) -> None:
    hits = wing.disk.hits if wing.disk else 0
    try:
        _transfer(wing, path, requests.data(content), account)
    except SandboxError:  # The disk watchdog may have cut it off.
        if wing.ended or not disk_was_hit(wing, hits):
            raise
    except OSError:
        disk_was_hit(wing, hits)
        raise
    if disk_was_hit(wing, hits):
        raise OSError(errno.ENOSPC, "the sandbox's disk limit is passed", os.fspath(path))


def disk_was_hit(wing: Wing, hits_before: int) -> bool:
    """Measuring now keeps the next command from being killed for what this write did."""
    if wing.disk is None:
        return False
    wing.disk.check()
    return wing.disk.hits > hits_before


def _transfer(
    wing: Wing, path: requests.Path, content: bytes | None, account: Account | None, most: int | None = None
) -> bytes:
    name = requests.encoded(path, "the path")
    wing.before_command()
    try:
        data = _converse(wing, name, content, account, most or MOST_READ)
    except (Lost, protocol.ProtocolError) as error:
        raise wing.explain(Lost(f"the transfer of {os.fspath(path)!r} was cut off: {error}")) from None
    finally:
        moved = wing.after_unreported_work()
    written = os.path.normpath(os.path.join(wing.spec.layout.workspace, path))
    for denial in moved if content is not None else ():
        if f"{written}/".startswith(f"{denial.target}/"):
            raise PermissionError(errno.EACCES, str(denial), os.fspath(path))
    return data


def _converse(wing: Wing, name: bytes, content: bytes | None, account: Account | None, most: int) -> bytes:
    received = bytearray()
    with wing.open(
        op="read" if content is None else "write",
        path=name,
        cwd=os.fsencode(wing.spec.layout.workspace),
        account=account.ids if account else None,
    ) as exchange:
        while True:
            for kind, payload in exchange.receive(_TIMEOUT):
                if kind == protocol.DONE:
                    return bytes(received)
                if kind == protocol.FAILED:
                    raise error_from(payload, os.fsdecode(name))
                if kind == protocol.STARTED:
                    exchange.queue(whole_input(content or b""))
                received += payload
                if len(received) > most:
                    raise OSError(errno.EFBIG, "over 1 GiB: stream it with start(['cat', path])", os.fsdecode(name))
