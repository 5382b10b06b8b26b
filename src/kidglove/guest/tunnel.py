"""Carrying one connection from the owner to a port inside, with no listener on the host. An action of `entries.py`."""

from __future__ import annotations

import errno
import os
import select

from kidglove.core import protocol
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.guest.entries import Reporter

_CHUNK = 1 << 16


def dial(request: dict[str, Any], reporter: Reporter) -> None:
    if "address" in request:
        server = socket.socket(socket.AF_UNIX)
        server.connect(request["address"])
    else:
        server = _connect(request["port"])
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.setblocking(False)
    reporter.send(protocol.STARTED)
    decoder, unsent = protocol.Decoder(), b""
    poller = select.poll()
    while True:
        # A server that answers before it has read everything must still be heard.
        poller.register(0, 0 if unsent else select.POLLIN)
        poller.register(server, select.POLLIN | (select.POLLOUT if unsent else 0))
        ready = dict(poller.poll())
        events = ready.get(server.fileno(), 0)
        if events & ~select.POLLOUT:
            if not (data := server.recv(_CHUNK)):
                return
            reporter.send(protocol.STDOUT, data)
        elif events:
            try:
                unsent = unsent[server.send(unsent) :]
            except ConnectionError:
                unsent = b""
        if 0 in ready:
            if unsent or not (data := os.read(0, _CHUNK)):
                return
            unsent = b"".join(payload for _, payload in decoder.feed(data))


def _connect(port: int) -> socket.socket:
    for family, address in ((socket.AF_INET, b"127.0.0.1"), (socket.AF_INET6, b"::1")):
        try:
            server = socket.socket(family)
            server.connect((address, port))
        except OSError:
            continue
        return server
    raise OSError(errno.ECONNREFUSED, "nothing listens there")
