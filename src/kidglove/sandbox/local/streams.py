"""Init's `entries` requests, for asyncio: files, folders, watches and ports, in constant memory."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kidglove.core import protocol
from kidglove.core.protocol import CHANGES, FIELDS
from kidglove.sandbox.local.exchange import Lost, error_from, input_frames
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.threads import on_thread, wait_for_event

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
    destination: str = ""  # the absolute path that a link leads to in the end, if it leads anywhere


class EntryReader:
    """Splits bytes into entries. No I/O."""

    def __init__(self, errors: str = "replace") -> None:
        """`errors` is for names that are not UTF-8."""
        self._held, self._errors = b"", errors

    def feed(self, data: bytes) -> list[Entry]:
        fields = (self._held + data).split(b"\0")
        whole = (len(fields) - 1) // FIELDS * FIELDS
        self._held = b"\0".join(fields[whole:])
        try:
            if len(self._held) > _LONGEST_ENTRY:
                raise ValueError
            return [_entry(fields[start : start + FIELDS], self._errors) for start in range(0, whole, FIELDS)]
        except ValueError:
            raise Lost("the sandbox sent a malformed entry") from None


def _entry(fields: list[bytes], errors: str) -> Entry:
    mode, mode_behind, size, nanoseconds = (int(field[:30]) for field in fields[2:6])
    if fields[0] not in _CHANGES or not (0 <= mode < 1 << 16 and 0 <= mode_behind < 1 << 16 and 0 <= size < 1 << 63):
        raise ValueError
    texts = (each.decode(errors=errors) for each in fields[:2] + fields[6:])
    change, path, owner, group, link, labels, destination = texts
    named = {name: value for name, _, value in (line.partition("=") for line in labels.split("\n") if line)}
    modified = min(max(nanoseconds / 1e9, 0), _YEAR_9999)
    return Entry(change, path, mode, mode_behind, size, modified, owner, group, link, named, destination)


class Stream:
    """One action under way. One task may read while another writes. Failures are OSErrors, or SandboxError."""

    def __init__(self, runtime: Runtime, action: str, user: str | int | None, **fields: Any) -> None:
        """It blocks, so call it on a thread. Paths are absolute."""
        self._context = context = runtime.contexts[0] if action == "dial" else runtime.context
        self._subject = fields.get("path", "")
        self._disk_hits = context.disk_hits
        self._is_writing = action == "write"
        self._decoder = protocol.Decoder()
        self._frames: deque[tuple[int, bytes]] = deque()
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._waiting = 0
        self._is_closed = self.is_done = False
        for name in fields.keys() & {"path", "destination", "address"}:
            fields[name] = os.fsencode(fields[name])
        account = runtime.ids(user)
        context.before_command(f"{action} {os.fsdecode(fields['path'])}" if "path" in fields else None)
        self._socket = socket.socket(fileno=context.open(op=action, account=account, **fields).detach())
        self._socket.setblocking(False)

    async def await_start(self) -> None:
        async with self._reading:
            if not await self._next(_TIMEOUT):
                raise TimeoutError

    async def read(self, seconds: float) -> bytes:
        """What has arrived, once anything has. Empty if nothing came in time, or at the end, when `is_done`."""
        async with self._reading:
            while not self.is_done and (frame := await self._next(seconds)):
                if frame[0] == protocol.STDOUT:
                    pieces = [frame[1]]
                    while self._frames and self._frames[0][0] == protocol.STDOUT:
                        pieces.append(self._frames.popleft()[1])
                    return b"".join(pieces)
            return b""

    async def read_entries(self) -> bytes:
        """All of them, for an EntryReader."""
        content, fields = bytearray(), 0
        async with asyncio.timeout(_TIMEOUT):
            while not self.is_done:
                data = await self.read(_TIMEOUT)
                content += data
                fields += data.count(0)
                if fields > MOST_ENTRIES * FIELDS or len(content) > _MOST_BYTES:
                    raise OSError(errno.E2BIG, f"over {MOST_ENTRIES:,} entries: list less at once", self._subject)
        return bytes(content)

    async def write(self, data: bytes) -> None:
        await self._send(input_frames(data))

    async def finish(self) -> None:
        """End what is sent. A file is whole on return."""
        await self._send([protocol.frame(protocol.END)])
        if self._is_writing:
            await self.read_entries()
            await self._check_disk()

    def close(self) -> None:
        """The descriptor stays open until no task waits on it, or the loop would watch whatever got its number."""
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._waiting:
            self._socket.close()

    async def _send(self, frames: Iterable[bytes]) -> None:
        try:
            async with self._writing:
                with self._in_use():
                    for frame in frames:
                        await asyncio.get_running_loop().sock_sendall(self._socket, frame)
        except OSError:
            if self._is_writing:
                await self.read_entries()  # which raises the reason
            raise BrokenPipeError(errno.EPIPE, "the other end has closed") from None

    async def _next(self, seconds: float) -> tuple[int, bytes] | None:
        """None if it did not come in time."""
        try:
            while not self._frames:
                if (data := await self._receive(seconds)) is None:
                    return None
                self._frames += self._decoder.feed(data)
            kind, payload = self._frames.popleft()
            if kind == protocol.FAILED:
                raise error_from(payload, self._subject)
        except (Lost, protocol.ProtocolError) as error:
            await self._check_disk()
            raise self._context.explain(Lost(f"the request was cut off: {error}")) from None
        self.is_done |= kind == protocol.DONE
        return kind, payload

    async def _receive(self, seconds: float) -> bytes | None:
        """It takes nothing from the socket until it has stopped waiting, so a cancelled read loses nothing."""
        await asyncio.sleep(0)  # A socket that always has data would otherwise keep the loop to itself.
        while True:
            try:
                data = self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                if await self._is_readable_within(seconds):
                    continue
                return None
            except OSError:
                data = b""
            if not data:
                raise Lost("its process in the sandbox has ended")
            return data

    async def _is_readable_within(self, seconds: float) -> bool:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with self._in_use():
            loop.add_reader(self._socket, readable.set)
            try:
                await wait_for_event(readable, seconds)
            finally:
                loop.remove_reader(self._socket)
        return readable.is_set()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if self._is_closed and not self._waiting:
                asyncio.get_running_loop().call_soon(self._socket.close)

    async def _check_disk(self) -> None:
        if self._is_writing and await on_thread(lambda: self._context.disk_was_hit(self._disk_hits)):
            raise OSError(errno.ENOSPC, "the sandbox's disk limit is passed", self._subject)
