"""The HTTP door: who may come in, and how much at once.

The token keeps other sandboxes out. It is not enough against other users, who can read a URL in a client's arguments,
so the connection must also come from a socket of our own user, as the egress proxy's does.
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack

import anyio
import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from kidglove.host.audit import Log
from kidglove.network.broker.relay import Relay
from kidglove.network.broker.settings import Settings, url_path
from kidglove.network.broker.upstream import Upstream

MOST_REQUEST_BYTES = 4 << 20
MOST_AT_ONCE = 64
_BETWEEN_REQUESTS = 0.01  # so that a flood cannot quickly push other records out of the audit log
_IDLE_CONNECTION = 600
_TABLE_READINGS = 3  # The kernel may skip a row while other sockets come and go.


def serve(settings: Settings, listener: socket.socket) -> None:
    asyncio.run(_serve(settings, listener))


async def _serve(settings: Settings, listener: socket.socket) -> None:
    async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
        doors = {}
        for launch in settings.launches:
            door = StreamableHTTPSessionManager(
                Relay(launch.server, Upstream(launch, tasks), settings.log).server,
                stateless=True,
                json_response=True,
                json_cancel_on_disconnect=True,
                max_request_body_size=MOST_REQUEST_BYTES,
            )
            await stack.enter_async_context(door.run())
            doors[url_path(settings.token, launch.server.name).encode()] = door
        config = uvicorn.Config(
            _Gate(doors, settings.log),
            http=_OwnUserOnly,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            timeout_keep_alive=_IDLE_CONNECTION,
        )
        await uvicorn.Server(config).serve([listener])
        tasks.cancel_scope.cancel()


class _Gate:
    def __init__(self, doors: Mapping[bytes, StreamableHTTPSessionManager], log: Log) -> None:
        self._doors = doors
        self._log = log
        self._inside = 0
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._turnstile:
            await asyncio.sleep(_BETWEEN_REQUESTS)

        async def send_noting_refusal(message: Scope) -> None:
            if message.get("status") == 413:
                self._note(f"the request is over {MOST_REQUEST_BYTES >> 20} MiB")
            await send(message)

        door = next((door for path, door in self._doors.items() if hmac.compare_digest(path, scope["raw_path"])), None)
        if door is None:
            response = PlainTextResponse(self._note("the URL is not one of this sandbox's $KIDGLOVE_MCP_NAME"), 404)
        elif scope["method"] != "POST":  # which tells a client that there is no stream of events
            response = PlainTextResponse("only POST is served", 405, {"Allow": "POST"})
        elif self._inside >= MOST_AT_ONCE:
            response = PlainTextResponse(self._note(f"{MOST_AT_ONCE} requests are under way: wait for one"), 429)
        else:
            self._inside += 1
            try:
                return await door.handle_request(scope, receive, send_noting_refusal)
            finally:
                self._inside -= 1
        return await response(scope, receive, send)

    def _note(self, reason: str) -> str:
        self._log.write("tool", server=None, tool=None, allowed=False, reason=reason)
        return reason


class _OwnUserOnly(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        if not (peer and own and user_of(peer, own) == os.geteuid()):
            transport.abort()


def user_of(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """Whose open IPv4 socket on this machine has these two ends."""
    ends = [f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}" for host, port in (local, remote)]
    for _ in range(_TABLE_READINGS):
        with open("/proc/net/tcp") as table:
            for row in map(str.split, table):
                if row[1:3] == ends and row[9] != "0":  # A closed socket has no inode, and is listed as root's.
                    return int(row[7])
    return None
