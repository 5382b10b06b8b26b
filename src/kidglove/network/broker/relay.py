"""The MCP server that a sandbox sees. Nothing is forwarded as it came: each call is made anew."""

from __future__ import annotations

from typing import Any

from mcp import MCPError, types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server

from kidglove.host.audit import Log
from kidglove.network.broker.upstream import Upstream
from kidglove.policy.sections import LONGEST_TOOL_NAME, McpServer
from kidglove.version import __version__

_METHODS = ("initialize", "server/discover", "ping", "tools/list", "tools/call")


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
