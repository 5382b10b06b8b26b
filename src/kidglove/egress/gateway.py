"""The proxy's listeners for one sandbox, and the connections that come of them."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kidglove.backends.base import OUTGOING, Port
from kidglove.egress import entrances
from kidglove.egress.checkpoint import Checkpoint
from kidglove.egress.destination import Destination
from kidglove.egress.dial import connect_socket
from kidglove.egress.inside import Inside
from kidglove.egress.names import Names
from kidglove.egress.streams import Plain, Stream, Tasks, pump, together
from kidglove.egress.wiring import PROXY, RESOLVER
from kidglove.errors import SandboxError

if TYPE_CHECKING:
    from kidglove.egress.settings import Settings

MOST_CONNECTIONS = 1024
_AFTER_A_FAILED_ACCEPT = 0.1

Handler = Callable[[Stream, Destination], Awaitable[None]]


class Gateway:
    def __init__(self, channel: socket.socket) -> None:
        self._inside = Inside(channel)
        self._listeners, self._outbound, self._inbound = Tasks(), Tasks(), Tasks()
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)
        self._is_open = False

    async def open(self, settings: Settings) -> bytes:
        self._checkpoint = Checkpoint(settings)
        self._names = Names(self._checkpoint, self._listen)
        self._is_open = True
        self._listeners.start(self._listen_on_all(settings.wiring.listeners))  # The sandbox may not be up yet.
        return self._checkpoint.authority.certificate if self._checkpoint.authority else b""

    async def set_setup(self, is_on: bool) -> None:
        self._checkpoint.rules.setup = is_on
        if not is_on:
            await self._outbound.end()

    async def refusals(self, since: float) -> list[tuple[str, str, str]]:
        return self._checkpoint.refusals(since)

    async def publish(self, port: int, host_port: int) -> int:
        if port == PROXY.number:
            raise SandboxError(f"port {port} is the sandbox's proxy: publish another")
        try:
            listener = socket.create_server(("127.0.0.1", host_port), backlog=MOST_CONNECTIONS)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise SandboxError(f"cannot publish on 127.0.0.1:{host_port} ({reason}): choose another port") from None
        listener.setblocking(False)
        bound: int = listener.getsockname()[1]
        self._own(listener, self._accept(listener, self._inbound, lambda visitor, _: self._let_in(visitor, port)))
        self._checkpoint.record("publish", port=port, host_port=bound)
        return bound

    async def close(self) -> None:
        for tasks in (self._listeners, self._outbound, self._inbound):
            await tasks.end()
        self._inside.close()
        if self._is_open:
            self._checkpoint.note_left_out()

    async def _listen_on_all(self, ports: tuple[Port, ...]) -> None:
        for port in ports:
            await self._listen(port)

    async def _listen(self, port: Port) -> asyncio.Task[None] | None:
        listener = await self._inside.open(port)
        if listener is None:
            return None
        if port == RESOLVER:
            return self._own(listener, self._names.serve(listener))
        serve = entrances.asked if port == PROXY else entrances.caught
        return self._own(
            listener,
            self._accept(listener, self._outbound, lambda client, to: serve(self._checkpoint, self._names, client, to)),
        )

    def _own(self, listener: socket.socket, serving: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._listeners.start(serving)
        task.add_done_callback(lambda _: listener.close())
        return task

    async def _accept(self, listener: socket.socket, tasks: Tasks, handle: Handler) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(_AFTER_A_FAILED_ACCEPT)
                continue
            try:
                await self._room.acquire()  # Past the limit, connections wait in the kernel's queue.
            except BaseException:
                connection.close()
                raise
            self._start(connection, tasks, handle)
            await asyncio.sleep(0)

    def _start(self, connection: socket.socket, tasks: Tasks, handle: Handler) -> None:
        async def serve() -> None:
            with suppress(OSError):  # a peer that hung up, or ran out of time
                await handle(Plain(connection), Destination(*connection.getsockname()[:2]))

        def release(_: object) -> None:
            connection.close()
            self._room.release()

        tasks.start(serve()).add_done_callback(release)

    async def _let_in(self, visitor: Stream, port: int) -> None:
        for address in ("127.0.0.1", "::1"):
            connection = await self._inside.open(Port(OUTGOING, address, port))
            if connection is None:
                continue
            try:
                server = await connect_socket(connection, address, port)
            except OSError:
                continue
            try:
                return await together(pump(visitor, server), pump(server, visitor))
            finally:
                server.close()
        return None
