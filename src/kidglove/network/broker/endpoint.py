"""The HTTP endpoint that a sandbox calls: who may come in, how much at once, and which calls are passed on.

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
from typing import Any

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from kidglove.host.audit import Log
from kidglove.network.broker.server_launch import BrokerSettings, url_path
from kidglove.network.broker.upstream import Upstream
from kidglove.policy.layering import LONGEST_TOOL_NAME, McpServer
from kidglove.version import __version__

MOST_REQUEST_BYTES = 4 << 20
MOST_AT_ONCE = 64
_BETWEEN_REQUESTS = 0.01  # so that a flood cannot quickly push other records out of the audit log
_IDLE_CONNECTION = 600
_TABLE_READINGS = 3  # The kernel may skip a row while other sockets come and go.

_METHODS = ("initialize", "server/discover", "ping", "tools/list", "tools/call")


def serve(settings: BrokerSettings, listener: socket.socket) -> None:
    asyncio.run(_serve(settings, listener))


async def _serve(settings: BrokerSettings, listener: socket.socket) -> None:
    async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
        managers = {}
        for launch in settings.launches:
            manager = StreamableHTTPSessionManager(
                Relay(launch.server, Upstream(launch, tasks), settings.log).server,
                stateless=True,
                json_response=True,
                json_cancel_on_disconnect=True,
                max_request_body_size=MOST_REQUEST_BYTES,
            )
            await stack.enter_async_context(manager.run())
            managers[url_path(settings.token, launch.server.name).encode()] = manager
        config = uvicorn.Config(
            _Admission(managers, settings.log),
            http=_OwnUserOnly,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            timeout_keep_alive=_IDLE_CONNECTION,
        )
        await uvicorn.Server(config).serve([listener])
        tasks.cancel_scope.cancel()


class _Admission:
    def __init__(self, managers: Mapping[bytes, StreamableHTTPSessionManager], log: Log) -> None:
        self._managers = managers
        self._log = log
        self._inside = 0
        self._pacing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._pacing:
            await asyncio.sleep(_BETWEEN_REQUESTS)

        async def send_noting_refusal(message: Scope) -> None:
            if message.get("status") == 413:
                self._note(f"the request is over {MOST_REQUEST_BYTES >> 20} MiB")
            await send(message)

        manager = next(
            (manager for path, manager in self._managers.items() if hmac.compare_digest(path, scope["raw_path"])), None
        )
        if manager is None:
            response = PlainTextResponse(self._note("the URL is not one of this sandbox's $KIDGLOVE_MCP_NAME"), 404)
        elif scope["method"] != "POST":  # which tells a client that there is no stream of events
            response = PlainTextResponse("only POST is served", 405, {"Allow": "POST"})
        elif self._inside >= MOST_AT_ONCE:
            response = PlainTextResponse(self._note(f"{MOST_AT_ONCE} requests are under way: wait for one"), 429)
        else:
            self._inside += 1
            try:
                return await manager.handle_request(scope, receive, send_noting_refusal)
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


# The MCP server that a sandbox sees. Nothing is forwarded as it came: each call is made anew.


class Relay:
    def __init__(self, policy: McpServer, upstream: Upstream, log: Log) -> None:
        self._policy = policy
        self._upstream = upstream
        self._log = log
        self._known: set[str] = set()
        self.server: Server[Any] = Server(
            policy.name, version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )
        self.server.middleware = [self._only_tools]

    async def _only_tools(self, ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
        if ctx.request_id is not None and ctx.method not in _METHODS:
            reason = "only tools pass into the sandbox"
            self._record(None, allowed=False, reason=reason, method=ctx.method[:LONGEST_TOOL_NAME])
            raise MCPError(types.METHOD_NOT_FOUND, reason)
        return await call_next(ctx)

    async def _list(self, _context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=await self._offered())

    async def _call(self, _context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        name = params.name
        if not self._policy.offers(name):
            raise self._refusal(name, f"the sandbox's policy does not list this tool in mcp.{self._policy.name}.tools")
        # A server might read a name that merely fits a wildcard, such as `list_/../delete`, as another tool's.
        if name not in self._known:
            try:
                await self._offered()
            except MCPError:
                self._record(name, allowed=False, reason="the server did not list its tools")
                raise
        if name not in self._known:
            raise self._refusal(name, "the server has no such tool")
        self._record(name, allowed=True)
        result = await self._upstream.call(name, params.arguments)
        return types.CallToolResult(
            content=result.content, structured_content=result.structured_content, is_error=result.is_error
        )

    async def _offered(self) -> list[types.Tool]:
        listed = await self._upstream.tools() if self._policy.tools else []
        offered = [tool.model_copy(update={"execution": None}) for tool in listed if self._policy.offers(tool.name)]
        self._known = {tool.name for tool in offered}
        return offered

    def _refusal(self, tool: str, reason: str) -> MCPError:
        self._record(tool, allowed=False, reason=reason)
        return MCPError(types.INVALID_PARAMS, reason)

    def _record(self, tool: str | None, **fields: object) -> None:
        self._log.write("tool", server=self._policy.name, tool=tool and tool[:LONGEST_TOOL_NAME], **fields)
