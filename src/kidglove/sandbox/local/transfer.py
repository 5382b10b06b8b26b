"""Reading, writing and listing files. Init does it, with a command's rights and no more."""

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
    from collections.abc import Callable, Generator, Iterable
    from typing import Any

    from kidglove.sandbox.local.context import MountContext

    Ids = tuple[int, int, tuple[int, ...]]  # user, group, groups

# A command can stop the process that serves the transfer.
_TIMEOUT = 120.0
_LONGEST_LISTING = 64 << 20
_LABELS = {"write": "write_file", "make_folder": "upload"}  # of the steps that they begin


def read(context: MountContext, path: validation.Path, most: int | None = None, *, account: Ids | None = None) -> bytes:
    received = bytearray()
    for piece in call(context, "read", path, account):
        received += piece
        if len(received) > (most or validation.MOST_READ):
            raise OSError(errno.EFBIG, "over 1 GiB: use stream_file or download", os.fspath(path))
    return bytes(received)


def write(
    context: MountContext,
    path: validation.Path,
    pieces: Iterable[bytes],
    *,
    account: Ids | None = None,
    mode: int | None = None,
) -> None:
    def content() -> Generator[bytes]:
        if mode is not None:  # once the file is open, and before it holds anything
            act(context, "change_mode", path, account, mode=mode)
        yield from pieces

    hits = context.disk_hits
    try:
        began = time.monotonic()
        list(call(context, "write", path, account, content))
        written = os.path.normpath(os.path.join(context.spec.layout.workspace, path))
        for denial in context.file_denials(began, keeps=True):  # It may be withheld.
            if f"{written}/".startswith(f"{denial.target}/"):
                raise PermissionError(errno.EACCES, str(denial), os.fspath(path))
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
        list(_converse(context, "write", os.fsencode(path), None, lambda: [content]))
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


def act(context: MountContext, op: str, path: validation.Path, account: Ids | None, **fields: Any) -> bytes:
    """The entries that it reports."""
    entries = bytearray()
    for piece in call(context, op, path, account, **fields):
        entries += piece
        if len(entries) > _LONGEST_LISTING:
            raise OSError(errno.E2BIG, "too many entries: list less at once", os.fspath(path))
    return bytes(entries)


def call(
    context: MountContext,
    op: str,
    path: validation.Path,
    account: Ids | None,
    content: Callable[[], Iterable[bytes]] | None = None,
    **fields: Any,
) -> Generator[bytes]:
    name = validation.encoded(path, "the path")
    if op != "change_mode":  # which is part of a write
        label = _LABELS.get(op)
        context.before_command(label and f"{label} {shell_word(os.fsdecode(name))}")
    try:
        yield from _converse(context, op, name, account, content, **fields)
    except (Lost, protocol.ProtocolError) as error:
        raise context.explain(Lost(f"the transfer of {os.fspath(path)!r} was cut off: {error}")) from None


def _converse(
    context: MountContext,
    op: str,
    name: bytes,
    account: Ids | None,
    content: Callable[[], Iterable[bytes]] | None,
    **fields: Any,
) -> Generator[bytes]:
    cwd = os.fsencode(context.spec.layout.workspace)
    with context.open(op=op, path=name, cwd=cwd, account=account, **fields) as exchange:
        while True:
            for kind, payload in exchange.receive(_TIMEOUT):
                if kind == protocol.DONE:
                    return
                if kind == protocol.FAILED:
                    raise error_from(payload, os.fsdecode(name))
                if kind == protocol.STARTED and content:
                    exchange.queue(whole_input(content()))
                if payload:
                    yield payload
