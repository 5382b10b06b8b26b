"""The proxy process. It serves every sandbox of one client, and ends when that client does."""

from __future__ import annotations

import asyncio
import os
import pickle
import resource
import socket
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from kidglove.core import wire
from kidglove.core.linux import privileges
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.plan import LISTENER, OUTGOING, Port
from kidglove.core.posix import IS_LINUX, close_from
from kidglove.errors import KidgloveError, SandboxError
from kidglove.network import listeners, renewal
from kidglove.network.byte_streams import Plain, Stream, Tasks, Tunnel, end, readable, together
from kidglove.network.destination import Destination, other_proxy_ports
from kidglove.network.dial import connect_socket
from kidglove.network.parent import Parents
from kidglove.network.policy_check import Connection, PendingApprovals, PolicyCheck
from kidglove.network.resolver import Resolver
from kidglove.network.sandbox_sockets import Inside, handed_over, is_connected
from kidglove.network.wiring import PROXY, RESOLVER, ProxySettings, loopback_listeners
from kidglove.policy.hosts import Narrowing, Rule

_RESOLVER_THREADS = 128
_MOST_FILES_ON_MACOS = 10240

MOST_CONNECTIONS = 1024
_AFTER_A_FAILED_ACCEPT = 0.1
_REACHED_BY_VISITORS = ("127.0.0.1", "::1", "0.0.0.0", "::")

Handler = Callable[[Connection, socket.socket, Destination], Awaitable[None]]


def main() -> None:
    close_from(3)
    os.chdir("/")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if IS_LINUX:
        privileges.refuse_tracing()  # which also forbids a core dump, with the secrets in it
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        most_files = min(most_files, _MOST_FILES_ON_MACOS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_serve(socket.socket(fileno=0), pidfd_open(os.getppid()) if IS_LINUX else None))


async def _serve(requests: socket.socket, client: int | None) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
    gateways: set[Gateway] = set()

    def report(error: BaseException) -> None:
        """This process has no standard error. What belongs to no one sandbox goes in the log of each."""
        for gateway in gateways:
            gateway.faulted(error)

    loop.set_exception_handler(lambda _, context: report(context.get("exception") or RuntimeError()))
    sandboxes, ending = Tasks(report), asyncio.Event()

    def admit() -> None:
        try:
            descriptors = wire.receive_descriptors(requests, 3)
        except EOFError:
            ending.set()
            loop.remove_reader(requests)
            return
        ends = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        if len(ends) >= 2:
            gateway = Gateway(*ends[1:])
            gateways.add(gateway)
            sandboxes.start(_attend(ends[0], gateway)).add_done_callback(lambda _: gateways.discard(gateway))

    if client is not None:  # Without it, the end of the request socket tells.
        loop.add_reader(client, ending.set)
    loop.add_reader(requests, admit)
    await ending.wait()
    if renewal.refreshes:
        if client is not None:
            loop.remove_reader(client)
        await asyncio.wait(renewal.refreshes)
    os._exit(0)


async def _attend(control: socket.socket, gateway: Gateway) -> None:
    """Answer the client's requests about one sandbox, until it hangs up."""
    requests, answers = await asyncio.open_unix_connection(sock=control)
    operations: dict[str, Any] = {
        "open": gateway.open,
        "setup": gateway.set_setup,
        "granted": gateway.set_granted,
        "narrowing": gateway.set_narrowing,
        "parents": gateway.set_parents,
        "publish": gateway.publish,
        "refusals": gateway.refusals,
        "close": gateway.close,
    }
    try:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await requests.readexactly(4), "little")
                op, arguments = pickle.loads(await requests.readexactly(size))
                try:
                    answer = pickle.dumps((None, await operations[op](*arguments)))
                except KidgloveError as error:
                    answer = pickle.dumps((str(error), None))
                answers.write(len(answer).to_bytes(4, "little") + answer)
    except Exception as error:
        gateway.faulted(error)
    finally:
        await gateway.close()
        answers.close()


class Gateway:
    """The proxy's listeners for one sandbox, and the connections that come of them.

    `channel` leads to the sandbox's back end, and `line` to a client that decides about unlisted hosts.
    """

    def __init__(self, channel: socket.socket, line: socket.socket | None = None) -> None:
        self._inside = Inside(channel)
        self._approvals = PendingApprovals(line)
        self._listeners, self._outbound, self._inbound, self._lookups = (Tasks(self.faulted) for _ in range(4))
        self._connections: dict[asyncio.Task[None], Connection] = {}
        self._granted_listeners: dict[Port, asyncio.Task[None]] = {}
        self._rewiring = asyncio.Lock()
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)
        self._is_open = False

    async def open(self, settings: ProxySettings) -> tuple[bytes, bytes]:
        """Returns the certificate and the key of the sandbox's CA, if it needs one."""
        self._policy_check = PolicyCheck(settings, self._approvals)
        self._planned = settings.wiring.listeners
        self._resolver = Resolver(self._policy_check, self._listen, settings.restarts)
        self._is_open = True
        self._listeners.start(self._listen_as_planned())  # The sandbox may not be up yet.
        authority = self._policy_check.authority
        return (authority.certificate, authority.key) if authority else (b"", b"")

    async def set_setup(self, is_on: bool) -> None:
        self._policy_check.rules.setup = is_on
        if not is_on:
            await self._outbound.end()

    async def set_granted(self, rules: tuple[Rule, ...], is_running: bool) -> None:
        self._policy_check.rules.granted = rules
        await self._end_forbidden()
        rewired = self._listeners.start(self._listen_as_granted())
        if is_running:
            await rewired

    async def set_narrowing(self, narrowing: Narrowing) -> None:
        self._policy_check.rules.narrowing = narrowing
        await self._end_forbidden()

    async def set_parents(self, parents: Parents) -> None:
        self._policy_check.dialer.parents = parents

    def faulted(self, error: BaseException) -> None:
        if self._is_open:
            self._policy_check.faulted(error)

    async def refusals(self, since: float) -> list[tuple[str, str, str]]:
        return self._policy_check.refusals(since)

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
        self._own(
            listener, self._accept(listener, self._inbound, lambda _, visitor, __: self._let_in(Plain(visitor), port))
        )
        self._policy_check.record("publish", port=port, host_port=bound)
        return bound

    async def close(self) -> None:
        for tasks in (self._listeners, self._outbound, self._inbound, self._lookups):
            await tasks.end()
        self._inside.close()
        self._approvals.close()
        if self._is_open:
            self._policy_check.note_left_out()

    async def _end_forbidden(self) -> None:
        await end([task for task, connection in self._connections.items() if not connection.is_still_allowed()])

    async def _listen_as_planned(self) -> None:
        for port in self._planned:
            await self._listen(port)

    async def _listen_as_granted(self) -> None:
        async with self._rewiring:
            wanted = loopback_listeners(self._policy_check.rules.granted).difference(self._planned)
            await end([self._granted_listeners.pop(port) for port in self._granted_listeners.keys() - wanted])
            for port in wanted - self._granted_listeners.keys():
                if task := await self._listen(port):
                    self._granted_listeners[port] = task

    async def _listen(self, port: Port) -> asyncio.Task[None] | None:
        listener = await self._inside.open(port)
        if listener is None:
            return None
        if port == RESOLVER and listener.family == socket.AF_UNIX:
            return self._own(
                listener, self._accept(listener, self._lookups, lambda _, pair, __: self._resolver.serve(pair))
            )
        if port == RESOLVER:
            return self._own(listener, self._resolver.serve(listener))
        serve = listeners.asked if port == PROXY else listeners.caught
        task = self._own(
            listener,
            self._accept(
                listener,
                self._outbound,
                lambda connection, client, to: serve(connection, self._resolver, Plain(client), to),
            ),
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
                accepted, _ = listener.accept()
            except OSError:
                self._room.release()
                await asyncio.sleep(_AFTER_A_FAILED_ACCEPT)
            else:
                self._start(accepted, tasks, handle)

    def _start(self, accepted: socket.socket, tasks: Tasks, handle: Handler) -> None:
        connection = Connection(self._policy_check)

        async def serve() -> None:
            with suppress(OSError):  # a peer that hung up, or ran out of time
                if accepted.family != socket.AF_UNIX:
                    return await handle(connection, accepted, Destination(*accepted.getsockname()[:2]))
                client, host, port = await handed_over(accepted)
                with client:
                    return await handle(connection, client, Destination(host, port))

        def release(task: asyncio.Task[None]) -> None:
            del self._connections[task]
            accepted.close()
            self._room.release()

        task = tasks.start(serve())
        self._connections[task] = connection
        task.add_done_callback(release)

    async def _let_in(self, visitor: Stream, port: int) -> None:
        for address in ("127.0.0.1", "::1"):
            outgoing = await self._inside.open(Port(OUTGOING, address, port))
            if outgoing is None:
                continue
            try:
                server = Plain(outgoing) if is_connected(outgoing) else await connect_socket(outgoing, address, port)
            except OSError:
                continue
            tunnel = Tunnel()
            try:
                return await together(tunnel.pump(visitor, server), tunnel.pump(server, visitor))
            finally:
                server.close()
        return None
