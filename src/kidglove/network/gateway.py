"""The proxy's listeners for one sandbox, and the connections that come of them."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kidglove.core.plan import LISTENER, OUTGOING, Port
from kidglove.core.posix import IS_LINUX
from kidglove.errors import SandboxError
from kidglove.network import listeners
from kidglove.network.connection import Passage
from kidglove.network.destination import Destination
from kidglove.network.dial import connect_socket
from kidglove.network.holding import Holding
from kidglove.network.names import Names
from kidglove.network.policy_check import Checkpoint
from kidglove.network.sandbox_sockets import Inside
from kidglove.network.streams import Plain, Stream, Tasks, Tunnel, end, readable, together
from kidglove.network.wiring import PROXY, RESOLVER, loopback_listeners, other_proxy_ports

if TYPE_CHECKING:
    from kidglove.network.parent import Parents
    from kidglove.network.proxy_settings import Settings
    from kidglove.policy.network import Narrowing, Rule

MOST_CONNECTIONS = 1024
_AFTER_A_FAILED_ACCEPT = 0.1
_REACHED_BY_VISITORS = ("127.0.0.1", "::1", "0.0.0.0", "::")

Handler = Callable[[Passage, Stream, Destination], Awaitable[None]]


class Gateway:
    """`channel` leads to the sandbox's back end, and `line` to an owner who decides about unlisted hosts."""

    def __init__(self, channel: socket.socket, line: socket.socket | None = None) -> None:
        self._inside = Inside(channel)
        self._holding = Holding(line)
        self._listeners, self._outbound, self._inbound = (Tasks(self.faulted) for _ in range(3))
        self._passages: dict[asyncio.Task[None], Passage] = {}
        self._granted_listeners: dict[Port, asyncio.Task[None]] = {}
        self._rewiring = asyncio.Lock()
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)
        self._is_open = False

    async def open(self, settings: Settings) -> bytes:
        self._checkpoint = Checkpoint(settings, self._holding)
        self._planned = settings.wiring.listeners
        self._names = Names(self._checkpoint, self._listen)
        self._is_open = True
        self._listeners.start(self._listen_as_planned())  # The sandbox may not be up yet.
        return self._checkpoint.authority.certificate if self._checkpoint.authority else b""

    async def set_setup(self, is_on: bool) -> None:
        self._checkpoint.rules.setup = is_on
        if not is_on:
            await self._outbound.end()

    async def set_granted(self, rules: tuple[Rule, ...], is_running: bool) -> None:
        self._checkpoint.rules.granted = rules
        await end([task for task, passage in self._passages.items() if not passage.is_still_allowed()])
        rewired = self._listeners.start(self._listen_as_granted())
        if is_running:
            await rewired

    async def set_narrowing(self, narrowing: Narrowing) -> None:
        self._checkpoint.rules.narrowing = narrowing
        await end([task for task, passage in self._passages.items() if not passage.is_still_allowed()])

    async def set_parents(self, parents: Parents) -> None:
        self._checkpoint.dialer.parents = parents

    def faulted(self, error: BaseException) -> None:
        if self._is_open:
            self._checkpoint.faulted(error)

    async def refusals(self, since: float) -> list[tuple[str, str, str]]:
        return self._checkpoint.refusals(since)

    async def publish(self, port: int, host_port: int) -> int:
        if port == PROXY.number:
            raise SandboxError(f"port {port} is the sandbox's proxy: publish another")
        taken = (each for each in (*self._planned, *self._granted_listeners) if each.kind == LISTENER)
        if any(each.number == port and each.address in _REACHED_BY_VISITORS for each in taken):
            # Visitors would be led out again, and perhaps round and round.
            raise SandboxError(f"port {port} leads out of the sandbox, as network.allow names it: publish another")
        try:
            listener = socket.create_server(("127.0.0.1", host_port), backlog=MOST_CONNECTIONS)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise SandboxError(f"cannot publish on 127.0.0.1:{host_port} ({reason}): choose another port") from None
        listener.setblocking(False)
        bound: int = listener.getsockname()[1]
        self._own(listener, self._accept(listener, self._inbound, lambda _, visitor, __: self._let_in(visitor, port)))
        self._checkpoint.record("publish", port=port, host_port=bound)
        return bound

    async def close(self) -> None:
        for tasks in (self._listeners, self._outbound, self._inbound):
            await tasks.end()
        self._inside.close()
        self._holding.close()
        if self._is_open:
            self._checkpoint.note_left_out()

    async def _listen_as_planned(self) -> None:
        for port in self._planned:
            await self._listen(port)

    async def _listen_as_granted(self) -> None:
        async with self._rewiring:
            wanted = loopback_listeners(self._checkpoint.rules.granted).difference(self._planned)
            await end([self._granted_listeners.pop(port) for port in self._granted_listeners.keys() - wanted])
            for port in wanted - self._granted_listeners.keys():
                if task := await self._listen(port):
                    self._granted_listeners[port] = task

    async def _listen(self, port: Port) -> asyncio.Task[None] | None:
        listener = await self._inside.open(port)
        if listener is None:
            return None
        if port == RESOLVER:
            return self._own(listener, self._names.serve(listener))
        serve = listeners.asked if port == PROXY else listeners.caught
        task = self._own(
            listener,
            self._accept(listener, self._outbound, lambda passage, client, to: serve(passage, self._names, client, to)),
        )
        if port == PROXY and not IS_LINUX:
            other_proxy_ports.add(number := listener.getsockname()[1])
            task.add_done_callback(lambda _: other_proxy_ports.discard(number))
        return task

    def _own(self, listener: socket.socket, serving: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._listeners.start(serving)
        task.add_done_callback(lambda _: listener.close())
        return task

    async def _accept(self, listener: socket.socket, tasks: Tasks, handle: Handler) -> None:
        while True:
            await readable(listener)
            await self._room.acquire()  # Past the limit, connections wait in the kernel's queue.
            try:
                connection, _ = listener.accept()
            except OSError:
                self._room.release()
                await asyncio.sleep(_AFTER_A_FAILED_ACCEPT)
            else:
                self._start(connection, tasks, handle)

    def _start(self, connection: socket.socket, tasks: Tasks, handle: Handler) -> None:
        passage = Passage(self._checkpoint)

        async def serve() -> None:
            with suppress(OSError):  # a peer that hung up, or ran out of time
                await handle(passage, Plain(connection), Destination(*connection.getsockname()[:2]))

        def release(task: asyncio.Task[None]) -> None:
            del self._passages[task]
            connection.close()
            self._room.release()

        task = tasks.start(serve())
        self._passages[task] = passage
        task.add_done_callback(release)

    async def _let_in(self, visitor: Stream, port: int) -> None:
        for address in ("127.0.0.1", "::1"):
            connection = await self._inside.open(Port(OUTGOING, address, port))
            if connection is None:
                continue
            try:
                server = await connect_socket(connection, address, port)
            except OSError:
                continue
            tunnel = Tunnel()
            try:
                return await together(tunnel.pump(visitor, server), tunnel.pump(server, visitor))
            finally:
                server.close()
        return None
