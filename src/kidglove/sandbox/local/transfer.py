"""Reading and writing single files. Init does it, with a command's rights and no more."""

from __future__ import annotations

import errno
import os
import time

from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.local.exchange import Lost, error_from, whole_input
from kidglove.text import shell_word

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.sandbox.local.context import MountContext

    Ids = tuple[int, int, tuple[int, ...]]  # user, group, groups

# A command can stop the process that serves the transfer.
_TIMEOUT = 120.0


def read(context: MountContext, path: validation.Path, most: int | None = None, *, account: Ids | None = None) -> bytes:
    return _transfer(context, path, None, account, most)


def write(context: MountContext, path: validation.Path, content: bytes, *, account: Ids | None = None) -> None:
    hits = context.disk_hits
    try:
        _transfer(context, path, content, account)
    except SandboxError:  # The disk watchdog may have cut it off.
        if context.ended or not context.disk_was_hit(hits):
            raise
    except OSError:
        context.disk_was_hit(hits)
        raise
    if context.disk_was_hit(hits):
        raise OSError(errno.ENOSPC, "the sandbox's disk limit is passed", os.fspath(path))


def put(context: MountContext, path: str, content: bytes) -> None:
    """A file of kidglove's own, before any command."""
    try:
        _converse(context, os.fsencode(path), content, None, 0)
    except (Lost, protocol.ProtocolError) as error:
        raise context.explain(Lost(error)) from None


def make_home(context: MountContext, folder: str, owner: Ids | None) -> None:
    """Make the folder if need be, and give all that is in it to `owner`."""
    with context.open(op="make_home", path=os.fsencode(folder), owner=owner and owner[:2]) as exchange:
        try:
            kind, payload = exchange.receive(_TIMEOUT)[0]
            if kind == protocol.FAILED:
                raise error_from(payload, folder)
        except (Lost, protocol.ProtocolError) as error:
            raise context.explain(Lost(error)) from None


def _transfer(
    context: MountContext,
    path: validation.Path,
    content: bytes | None,
    account: Ids | None,
    most: int | None = None,
) -> bytes:
    name = validation.encoded(path, "the path")
    context.before_command(None if content is None else f"write_file {shell_word(os.fsdecode(name))}")
    began = time.monotonic()
    try:
        data = _converse(context, name, content, account, most or validation.MOST_READ)
    except (Lost, protocol.ProtocolError) as error:
        raise context.explain(Lost(f"the transfer of {os.fspath(path)!r} was cut off: {error}")) from None
    written = os.path.normpath(os.path.join(context.spec.layout.workspace, path))
    for denial in context.file_denials(began, keeps=True) if content is not None else ():  # It may be withheld.
        if f"{written}/".startswith(f"{denial.target}/"):
            raise PermissionError(errno.EACCES, str(denial), os.fspath(path))
    return data


def _converse(context: MountContext, name: bytes, content: bytes | None, account: Ids | None, most: int) -> bytes:
    received = bytearray()
    with context.open(
        op="read" if content is None else "write",
        path=name,
        cwd=os.fsencode(context.spec.layout.workspace),
        account=account,
    ) as exchange:
        while True:
            for kind, payload in exchange.receive(_TIMEOUT):
                if kind == protocol.DONE:
                    return bytes(received)
                if kind == protocol.FAILED:
                    raise error_from(payload, os.fsdecode(name))
                if kind == protocol.STARTED and content is not None:
                    exchange.queue(whole_input(content))
                received += payload
                if len(received) > most:
                    raise OSError(errno.EFBIG, "over 1 GiB: stream it with start(['cat', path])", os.fsdecode(name))
