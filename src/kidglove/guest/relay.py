"""Connections that cross a mux: caught on one side, and made again to the same address on the other."""

from __future__ import annotations

import time

from kidglove.core.linux import listeners
from kidglove.core.linux.routes import family_of
from kidglove.core.posix import socket
from kidglove.guest import mux

RESOLVER = ("127.0.0.1", 53)
LARGEST_DATAGRAM = 4096
_DIAL_PATIENCE = 2.0  # Only loopback is ever dialled, which answers at once unless its queue is full.
_AFTER_A_FAILED_ACCEPT = 0.01


def target(address: str, port: int) -> bytes:
    return f"{address} {port}".encode()


def _parsed(text: bytes) -> tuple[str, int]:
    """Raises OSError unless it is a numeric address and a port."""
    address, _, port = text[:64].decode("ascii", "replace").partition(" ")
    if not (address.isascii() and address.isprintable() and port.isascii() and port.isdigit() and int(port) < 65536):
        raise OSError("a malformed address")
    socket.inet_pton(family_of(address), address)
    return address, int(port)


class Relay:
    def __init__(self, carrier: mux.Mux) -> None:
        self._mux = carrier
        self._listeners: dict[bytes, socket.socket] = {}

    def listen(self, where: bytes) -> None:
        """Nothing happens if the port is taken, or the family is absent."""
        if where in self._listeners:
            return
        try:
            listener = listeners.listen(*_parsed(where), needs_freebind=False)  # gVisor lacks it
        except OSError:
            return
        listener.setblocking(False)
        self._listeners[where] = listener
        self._mux.watched[listener.fileno()] = lambda: self._catch(listener)

    def dial(self, number: int, where: bytes) -> None:
        connection = _connected(where)
        if connection is None and where.startswith(b"127.0.0.1 "):  # A server may listen on either loopback address.
            connection = _connected(where.replace(b"127.0.0.1", b"::1"))
        self._mux.accept(connection, number)

    def _catch(self, listener: socket.socket) -> None:
        try:
            connection = socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            where = target(*connection.getsockname()[:2])
        except OSError:
            time.sleep(_AFTER_A_FAILED_ACCEPT)
        else:
            self._mux.open(connection, mux.DIAL, where)


def _connected(where: bytes) -> socket.socket | None:
    try:
        address, port = _parsed(where)
        made = socket.socket(family_of(address))
    except OSError:
        return None
    try:
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        made.settimeout(_DIAL_PATIENCE)
        made.connect((address.encode(), port))
    except OSError:
        made.close()
        return None
    return made
