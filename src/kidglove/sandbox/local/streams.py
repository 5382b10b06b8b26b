"""The owner's side of `guest/entries.py`, for asyncio: files, folders, watches and ports, in constant memory."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kidglove.core import protocol
from kidglove.core.protocol import CHANGES, FIELDS
from kidglove.errors import SandboxError
from kidglove.sandbox.local.exchange import Lost, error_from, input_frames
from kidglove.sandbox.local.transfer import disk_was_hit
from kidglove.sandbox.threads import on_thread

if TYPE_CHECKING:
    from kidglove.sandbox.local.runtime import Runtime

MOST_ENTRIES = 200_000
_MOST_BYTES = 64 << 20
_LONGEST_ENTRY = 1 << 18
_READ_SIZE = 1 << 18
_TIMEOUT = 120.0  # A command can stop the process that serves the request.
_YEAR_9999 = 253_400_000_000
_CHANGES = {b"", *CHANGES}


@dataclass(frozen=True, slots=True)
class Entry:
    """What the sandbox says of one file. None of it can be trusted."""

    change: str  # from a watch: "create", "write", "remove", "rename" or "chmod"
    path: str
    mode: int  # 0 if the file has gone
    mode_behind: int  # of what a link leads to
    size: int
    modified: float
    owner: str
    group: str
    link: str
    labels: dict[str, str]


class EntryReader:
    """Splits bytes into entries. No I/O."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> list[Entry]:
        fields = (self._held + data).split(b"\0")
        whole = (len(fields) - 1) // FIELDS * FIELDS
        self._held = b"\0".join(fields[whole:])
        try:
            if len(self._held) > _LONGEST_ENTRY:
                raise ValueError
            return [_entry(fields[start : start + FIELDS]) for start in range(0, whole, FIELDS)]
        except ValueError:
            raise Lost("the sandbox sent a malformed entry") from None


def _entry(fields: list[bytes]) -> Entry:
    mode, mode_behind, size, nanoseconds = (int(field[:30]) for field in fields[2:6])
    if fields[0] not in _CHANGES or not (0 <= mode < 1 << 16 and 0 <= mode_behind < 1 << 16 and 0 <= size < 1 << 63):
        raise ValueError
    change, path, owner, group, link, labels = (each.decode(errors="replace") for each in fields[:2] + fields[6:])
    named = {name: value for name, _, value in (line.partition("=") for line in labels.split("\n") if line)}
    modified = min(max(nanoseconds / 1e9, 0), _YEAR_9999)
    return Entry(change, path, mode, mode_behind, size, modified, owner, group, link, named)


class Channel:
    """One action under way. One task may read while another writes. Failures are OSErrors, or SandboxError."""

    def __init__(self, runtime: Runtime, request: dict[str, Any]) -> None:
        self._context = context = runtime.context
        self._subject = os.fsdecode(request.get("path", b""))
        self._disk_hits = context.disk.hits if context.disk else 0
        self._is_writing = request["action"] == "write"
        self._decoder = protocol.Decoder()
        self._entries = EntryReader()
        self._frames: deque[tuple[int, bytes]] = deque()
        self._waiting = 0
        self._is_closed = self._is_done = False
        # Masks must be up to date, as for a command. Nothing is left to sweep afterwards: no host folder is written.
        context.before_command()
        try:
            self._stream = socket.socket(fileno=context.open(op="entries", **request).detach())
        finally:
            context.after_unreported_work()
        self._stream.setblocking(False)

    @classmethod
    async def open(cls, runtime: Runtime, action: str, user: str | int | None, **fields: Any) -> Channel:
        def start() -> Channel:
            if runtime.context.view.written:
                raise SandboxError("these file calls need a sandbox that writes to no folder of the host")
            account = runtime.account(user)
            return cls(runtime, {"action": action, "account": account.ids if account else None, **fields})

        return await on_thread(start, Channel.close)

    async def await_start(self) -> None:
        async with asyncio.timeout(_TIMEOUT):
            await self._next()

    async def read(self) -> bytes:
        """Empty at the end."""
        while not self._is_done:
            kind, payload = await self._next()
            if kind == protocol.STDOUT:
                return payload
        return b""

    async def read_entries(self) -> list[Entry]:
        """Empty at the end."""
        while data := await self.read():
            if entries := self._entries.feed(data):
                return entries
        return []

    async def all_entries(self) -> list[Entry]:
        entries, size = [], 0
        async with asyncio.timeout(_TIMEOUT):
            while data := await self.read():
                entries += self._entries.feed(data)
                size += len(data)
                if len(entries) > MOST_ENTRIES or size > _MOST_BYTES:
                    raise OSError(errno.E2BIG, f"over {MOST_ENTRIES:,} entries: list less at once", self._subject)
        return entries

    async def write(self, data: bytes) -> None:
        for frame in input_frames(data):
            await self._send(frame)

    async def finish(self) -> None:
        """End a file, and return once it is written."""
        await self._send(protocol.frame(protocol.END))
        await self.all_entries()
        await self._check_disk()

    def close(self) -> None:
        """The descriptor stays open until no task waits on it, or the loop would watch whatever got its number."""
        self._is_closed = True
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        if not self._waiting:
            self._stream.close()

    async def _send(self, frame: bytes) -> None:
        self._waiting += 1
        try:
            await asyncio.get_running_loop().sock_sendall(self._stream, frame)
        except OSError:
            if self._is_writing:
                await self.all_entries()  # which raises the reason
            raise BrokenPipeError(errno.EPIPE, "the other end has closed") from None
        finally:
            self._stop_waiting()

    async def _next(self) -> tuple[int, bytes]:
        try:
            while not self._frames:
                self._frames += self._decoder.feed(await self._receive())
            kind, payload = self._frames.popleft()
            if kind == protocol.FAILED:
                raise error_from(payload, self._subject)
        except (Lost, protocol.ProtocolError) as error:
            await self._check_disk()
            raise self._context.explain(Lost(f"the request was cut off: {error}")) from None
        self._is_done |= kind == protocol.DONE
        return kind, payload

    async def _receive(self) -> bytes:
        self._waiting += 1
        try:
            await asyncio.sleep(0)  # A socket that always has data would otherwise keep the loop to itself.
            data = await asyncio.get_running_loop().sock_recv(self._stream, _READ_SIZE)
        except OSError:
            data = b""
        finally:
            self._stop_waiting()
        if not data:
            raise Lost("its process in the sandbox has ended")
        return data

    def _stop_waiting(self) -> None:
        self._waiting -= 1
        if self._is_closed and not self._waiting:
            asyncio.get_running_loop().call_soon(self._stream.close)

    async def _check_disk(self) -> None:
        if self._is_writing and await on_thread(lambda: disk_was_hit(self._context, self._disk_hits)):
            raise OSError(errno.ENOSPC, "the sandbox's disk limit is passed", self._subject)
