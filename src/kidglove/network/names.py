"""DNS inside a sandbox, for programs that ignore proxy variables.

An allowed name gets a made-up address on which the proxy listens. Nothing is looked up here, so a query, whether
allowed or refused, never leaves the machine.
"""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kidglove.core.plan import LISTENER, Port
from kidglove.network import dns
from kidglove.network.destination import Destination, Malformed
from kidglove.network.refusal import Refusal
from kidglove.network.streams import Tasks
from kidglove.network.wiring import NAME_POOL
from kidglove.policy.hosts import is_address
from kidglove.policy.network import Rule

if TYPE_CHECKING:
    from kidglove.network.policy_check import Checkpoint

_POOL = ipaddress.ip_interface(NAME_POOL)
_MOST_NAMES = 256
_LARGEST_QUERY = 1232


class Names:
    """`listen` starts catching connections to a port, until the task that it returns is cancelled."""

    def __init__(self, checkpoint: Checkpoint, listen: Callable[[Port], Awaitable[asyncio.Task[None] | None]]) -> None:
        self._checkpoint = checkpoint
        self._listen = listen
        self._addresses: dict[str, str] = {}  # by name, the least recently asked for first
        self._names: dict[str, str] = {}
        self._listeners: dict[str, dict[int, asyncio.Task[None]]] = {}
        self._issued = 0
        self._issuing = asyncio.Lock()

    def behind(self, destination: Destination) -> Destination:
        """Turn a made-up address back into its name."""
        return destination._replace(host=self._names.get(destination.host, destination.host))

    async def serve(self, server: socket.socket) -> None:
        loop, held = asyncio.get_running_loop(), Tasks(self._checkpoint.faulted)
        try:
            while True:
                await asyncio.sleep(0)
                try:
                    data, sender = await loop.sock_recvfrom(server, _LARGEST_QUERY)
                    query = dns.parse_query(data)
                except (ValueError, OSError):
                    continue
                if name := self._name_to_hold(query):
                    held.start(self._reply_when_decided(server, sender, query, name))
                else:
                    await self._reply(server, sender, query)
        finally:
            await held.end()

    def _name_to_hold(self, query: dns.Query) -> str | None:
        try:
            name = Destination.of(query.name, 1).host
            if query.wants_address and not (_is_local(name) or is_address(name)):
                self._ports_for(name)
        except Refusal as refusal:
            if refusal.grant and self._checkpoint.holding.can_ask(refusal.grant):
                return refusal.grant
        return None

    async def _reply_when_decided(self, server: socket.socket, sender: Any, query: dns.Query, name: str) -> None:
        # If a lasting grant came with the answer, no allowance may outlive its revoking.
        if await self._checkpoint.holding.ask(name) and not self._is_listed(name):
            self._checkpoint.holding.approve_lookup(name)
        await self._reply(server, sender, query)

    def _is_listed(self, name: str) -> bool:
        try:
            return bool(self._checkpoint.rules.ports_for(name))
        except Refusal:
            return False

    def _ports_for(self, name: str) -> tuple[int, ...]:
        rules = self._checkpoint.rules
        if self._checkpoint.holding.follows_lookup(name):
            rules = rules.including((Rule(name),))
        return rules.ports_for(name)

    async def _reply(self, server: socket.socket, sender: Any, query: dns.Query) -> None:
        answer = await self._answer(query)
        with suppress(OSError):
            server.sendto(answer, sender)

    async def _answer(self, query: dns.Query) -> bytes:
        try:
            name = Destination.of(query.name, 1).host
        except Malformed:
            return dns.no_such_name(query)
        if _is_local(name):
            return dns.answer(query, "127.0.0.1")
        try:
            ports = self._ports_for(name)
        except Refusal as refusal:
            # Reverse and service lookups are routine, and failing is their usual outcome.
            if query.wants_address:
                self._checkpoint.refused(name, refusal)
            return dns.no_such_name(query)
        async with self._issuing:
            return dns.answer(query, await self._address_for(name, ports) if query.wants_ipv4 else None)

    async def _address_for(self, name: str, ports: tuple[int, ...]) -> str:
        if name not in self._addresses:
            if len(self._addresses) >= _MOST_NAMES:
                self._forget(next(iter(self._addresses)))
            self._issued = self._issued % (_POOL.network.num_addresses - 3) + 1
            self._addresses[name] = str(_POOL.ip + self._issued)
        address = self._addresses[name] = self._addresses.pop(name)
        self._names[address] = name
        listeners = self._listeners.setdefault(name, {})
        for port in set(ports) - set(listeners):
            if task := await self._listen(Port(LISTENER, address, port)):
                listeners[port] = task
        return address

    def _forget(self, name: str) -> None:
        self._names.pop(self._addresses.pop(name), None)
        for task in self._listeners.pop(name).values():
            task.cancel()


def _is_local(name: str) -> bool:
    return name == "localhost" or name.endswith(".localhost")
