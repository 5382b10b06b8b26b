"""Sockets within a sandbox's network namespace, which its keeper makes for the proxy outside.

The namespace has no device but loopback, so these are the only way through. The proxy asks over the sandbox's
socket channel with a `Port`, and is answered with a descriptor, or without one if that failed. Until it first
asks, the keeper holds the planned listeners, and sends WAKE when one is used.
"""

from __future__ import annotations

import errno

from kidglove.core import wire
from kidglove.core.linux import listeners, routes
from kidglove.core.plan import DATAGRAMS, OUTGOING, WAKE, Port, decode, step
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.plan import Wiring

_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EOPNOTSUPP, errno.EACCES)


class Sockets:
    def __init__(self, channel: int, wiring: Wiring) -> None:
        self._channel: socket.socket | None = socket.socket(fileno=channel)
        self._waiting: dict[Port, socket.socket] = {}
        self._woken = False
        with step("wiring the network"):
            if wiring.name_pool:
                routes.add_loopback_network(wiring.name_pool)
            for network in wiring.local_networks:
                with _where_ipv6_exists(network):
                    routes.route_to_self(network)
            for port in wiring.listeners:
                with _where_ipv6_exists(port.address):
                    self._waiting[port] = _open(port)

    def descriptors(self) -> list[int]:
        """Call `attend` when any is readable."""
        if self._channel is None:
            return []
        return [each.fileno() for each in (self._channel, *(() if self._woken else self._waiting.values()))]

    def attend(self, ready: set[int]) -> None:
        assert self._channel
        was_woken, self._woken = self._woken, True
        try:
            if self._channel.fileno() in ready:
                self._hand_over(self._channel)
            elif not was_woken:
                self._channel.send(WAKE)
        except (EOFError, OSError):
            # Without a proxy the network is closed: connections are refused rather than left waiting.
            for each in (self._channel, *self._waiting.values()):
                each.close()
            self._channel = None

    def _hand_over(self, channel: socket.socket) -> None:
        request = channel.recv(4096)
        if not request:
            raise EOFError
        port: Port = decode(request)
        try:
            made = self._waiting.pop(port, None) or _open(port)
        except OSError:
            channel.send(b".")
            return
        self.asked_for(port)
        wire.send_descriptors(channel, made.fileno())
        made.close()

    def asked_for(self, port: Port) -> None:
        """Called before the proxy gets it."""


def _open(port: Port) -> socket.socket:
    if port.kind == OUTGOING:
        return socket.socket(routes.family_of(port.address))
    return listeners.listen(port.address, port.number, datagrams=port.kind == DATAGRAMS)


class _where_ipv6_exists:
    def __init__(self, address: str) -> None:
        self._is_ipv6 = ":" in address

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return self._is_ipv6 and isinstance(error, OSError) and error.errno in _NO_IPV6
