"""DNS inside a sandbox, for programs that ignore proxy variables.

An allowed name gets a made-up address on which the proxy listens. Nothing is looked up here, so a query, whether
allowed or refused, never leaves the machine.
"""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from kidglove.core.plan import LISTENER, Port
from kidglove.network.byte_streams import Tasks
from kidglove.network.destination import Destination, Malformed
from kidglove.network.policy_check import PolicyCheck
from kidglove.network.traffic_rules import Refusal
from kidglove.network.wiring import NAME_POOL
from kidglove.policy.hosts import Rule, is_address
from kidglove.record import Record

_POOL = ipaddress.ip_interface(NAME_POOL)
_MOST_NAMES = 256
_APART = 10_000
_LARGEST_QUERY = 1232

_HEADER = struct.Struct("!6H")  # identifier, flags, and the sizes of the four sections
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_NO_ERROR, _NO_SUCH_NAME = 0, 3
_A, _AAAA = 1, 28
_INTERNET = 1
_MAX_LABEL, _MAX_NAME = 63, 255
_NAME_IN_QUESTION = 0xC000 | _HEADER.size  # a compression pointer


class Resolver:
    """`listen` starts catching connections to a port, until the task that it returns is cancelled."""

    def __init__(
        self, policy_check: PolicyCheck, listen: Callable[[Port], Awaitable[asyncio.Task[None] | None]], restarts: int
    ) -> None:
        self._policy_check = policy_check
        self._listen = listen
        self._addresses: dict[str, str] = {}  # by name, the least recently asked for first
        self._names: dict[str, str] = {}
        self._listeners: dict[str, dict[int, asyncio.Task[None]]] = {}
        self._issued = restarts * _APART  # A program may still hold an address that an earlier proxy gave out.
        self._issuing = asyncio.Lock()

    def behind(self, destination: Destination) -> Destination:
        """Turn a made-up address back into its name."""
        return destination._replace(host=self._names.get(destination.host, destination.host))

    async def serve(self, server: socket.socket) -> None:
        """It is a UDP socket, or in a sandbox that has no network one end of a pair, for one program's lookups."""
        is_pair = server.family == socket.AF_UNIX
        loop, waiting = asyncio.get_running_loop(), Tasks(self._policy_check.faulted)
        try:
            while True:
                await asyncio.sleep(0)
                try:
                    data, sender = await loop.sock_recvfrom(server, _LARGEST_QUERY)
                    if not data and is_pair:
                        return
                    query = parse_query(data)
                except (ValueError, OSError) as error:
                    if is_pair and isinstance(error, OSError):
                        return
                    continue
                if name := self._name_to_ask_about(query):
                    waiting.start(self._reply_when_decided(server, sender, query, name))
                else:
                    await self._reply(server, sender, query)
        finally:
            await waiting.end()

    def _name_to_ask_about(self, query: Query) -> str | None:
        try:
            name = Destination.of(query.name, 1).host
            if query.wants_address and not (_is_local(name) or is_address(name)):
                self._ports_for(name)
        except Refusal as refusal:
            if refusal.grant and self._policy_check.approvals.can_ask(refusal.grant):
                return refusal.grant
        return None

    async def _reply_when_decided(self, server: socket.socket, sender: Any, query: Query, name: str) -> None:
        # If a lasting grant came with the answer, no allowance may outlive its revoking.
        if await self._policy_check.approvals.ask(name) and not self._is_listed(name):
            self._policy_check.approvals.approve_lookup(name)
        await self._reply(server, sender, query)

    def _is_listed(self, name: str) -> bool:
        try:
            return bool(self._policy_check.rules.ports_for(name))
        except Refusal:
            return False

    def _ports_for(self, name: str) -> tuple[int, ...]:
        rules = self._policy_check.rules
        if self._policy_check.approvals.follows_lookup(name):
            rules = rules.including((Rule(name),))
        return rules.ports_for(name)

    async def _reply(self, server: socket.socket, sender: Any, query: Query) -> None:
        answer = await self._answer(query)
        with suppress(OSError):
            server.sendto(answer, sender) if sender else server.send(answer)

    async def _answer(self, query: Query) -> bytes:
        try:
            name = Destination.of(query.name, 1).host
        except Malformed:
            return no_such_name(query)
        if _is_local(name):
            return answer(query, "127.0.0.1")
        try:
            ports = self._ports_for(name)
        except Refusal as refusal:
            # Reverse and service lookups are routine, and failing is their usual outcome.
            if query.wants_address:
                self._policy_check.refused(name, refusal)
            return no_such_name(query)
        async with self._issuing:
            return answer(query, await self._address_for(name, ports) if query.wants_ipv4 else None)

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


# Just enough DNS (RFC 1035) to answer a sandbox's lookups, without I/O. No query is ever forwarded.


class Query(Record):
    name: str  # as sent, not normalised; no trailing dot
    wants_ipv4: bool
    wants_address: bool
    identifier: int
    recursion_desired: bool
    question: bytes  # echoed exactly, since some resolvers randomise the case and check it


def parse_query(data: bytes) -> Query:
    """Whatever follows the question, such as EDNS, is ignored."""
    if len(data) < _HEADER.size:
        raise ValueError("the DNS query is cut short")
    identifier, flags, questions, *_ = _HEADER.unpack_from(data)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("not a DNS query with one question")
    name, end = _read_name(data)
    if len(data) < end + 4:
        raise ValueError("the DNS query is cut short")
    kind, family = struct.unpack_from("!2H", data, end)
    return Query(
        name=name,
        wants_ipv4=family == _INTERNET and kind == _A,
        wants_address=family == _INTERNET and kind in (_A, _AAAA),
        identifier=identifier,
        recursion_desired=bool(flags & _RECURSION_DESIRED),
        question=data[_HEADER.size : end + 4],
    )


def answer(query: Query, address: str | None) -> bytes:
    """Says that the name exists, with the IPv4 `address` if there is one and the query asks for it."""
    if address is None or not query.wants_ipv4:
        return _response(query, _NO_ERROR)
    # A lifetime of zero, so that no cache outlives a change of rules.
    record = struct.pack("!3HIH", _NAME_IN_QUESTION, _A, _INTERNET, 0, 4) + socket.inet_pton(socket.AF_INET, address)
    return _response(query, _NO_ERROR, record)


def no_such_name(query: Query) -> bytes:
    return _response(query, _NO_SUCH_NAME)


def _response(query: Query, code: int, *records: bytes) -> bytes:
    flags = _RESPONSE | _RECURSION_AVAILABLE | (_RECURSION_DESIRED if query.recursion_desired else 0) | code
    return _HEADER.pack(query.identifier, flags, 1, len(records), 0, 0) + query.question + b"".join(records)


def _read_name(data: bytes) -> tuple[str, int]:
    labels: list[bytes] = []
    position = _HEADER.size
    while position < min(len(data), _HEADER.size + _MAX_NAME):
        length = data[position]
        position += 1
        if length == 0:
            return b".".join(labels).decode("latin-1"), position
        label = data[position : position + length]
        # A dot inside a label would give two different names the same text.
        if length > _MAX_LABEL or b"." in label:
            raise ValueError("a DNS label is compressed or contains a dot")
        labels.append(label)
        position += length
    raise ValueError("the DNS name is cut short or too long")
