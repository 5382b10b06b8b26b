"""The server's life, and which tool does what."""

import asyncio
import signal
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from kidglove.approval.questions import Access
from kidglove.errors import KidgloveError
from kidglove.integrations.bash.tool import BashTool
from kidglove.integrations.desktop import view_addresses
from kidglove.integrations.desktop.desktop import Desktop
from kidglove.integrations.desktop.programs import DISPLAY
from kidglove.integrations.mcp.calls import Call, Calls
from kidglove.integrations.mcp.cells import run_cell
from kidglove.integrations.mcp.definitions import Arguments, Definitions, Edit, Read, Run, RunCode, RunWithAccess, Write
from kidglove.integrations.mcp.desktop_tools import DesktopTools
from kidglove.integrations.mcp.elicitation import Elicitation, Reply
from kidglove.integrations.mcp.text_files import Files
from kidglove.policy.model import Policy
from kidglove.sandbox.results import Denial
from kidglove.sandbox.sandbox import Sandbox
from kidglove.version import __version__

_FAILED = 125


def serve(workspace: str, policy: Policy, *, with_desktop: bool = False) -> tuple[int, list[Denial]]:
    """Until the client goes or a signal comes. Returns the exit status, and the denials that no call has reported."""
    calls = Calls()
    ended: Future[int] = Future()

    def end(status: int) -> None:
        with suppress(InvalidStateError):
            ended.set_result(status)

    def converse(server: Server[Any]) -> None:
        try:
            asyncio.run(_over_stdio(server))
        except* BrokenPipeError:
            end(0)
        else:
            end(0)
        finally:
            end(_FAILED)

    if with_desktop:
        policy = policy.merge(Policy(env={"set": {"DISPLAY": DISPLAY}}))
    with Sandbox(workspace, policy, keep_home=True, approver=calls.approve) as box, ExitStack() as stack:
        desktop = stack.enter_context(Desktop(box)) if with_desktop else None
        if desktop:
            view_addresses.announce(box, desktop.view())
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda number, _: end(128 + number))
        # On a thread, because the SDK's reading of standard input cannot be cancelled.
        threading.Thread(target=converse, args=(Tools(box, policy, calls, desktop).server,), daemon=True).start()
        status = ended.result()
        calls.cancel_all()
        return status, box.close()


async def _over_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class Tools:
    def __init__(self, box: Sandbox, policy: Policy, calls: Calls, desktop: Desktop | None = None) -> None:
        self._desktop = DesktopTools(desktop) if desktop else None
        self._calls = calls
        self._elicitation = Elicitation(calls)
        self._definitions = Definitions(policy)
        self._box = box
        self._bash = BashTool(box)
        self._files = Files(box)
        self.server: Server[Any] = Server(
            "kidglove",
            version=__version__,
            instructions=f"These tools share one sandbox. Its mode is {policy.sandbox}, its workspace {box.workspace}.",
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    async def _list(self, _context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._definitions.tools + (self._desktop.tools if self._desktop else []))

    async def _call(self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Reply:
        try:
            if params.request_state is not None:
                call = self._elicitation.resume(params)
            elif (desktop := self._desktop) and params.name in desktop.names:
                given = params.arguments or {}
                call = await self._calls.start("desktop", lambda call: desktop.perform(call, params.name, given))
            else:
                call = await self._start(self._definitions.parse(params.name, params.arguments or {}))
        except KidgloveError as error:
            return _result(str(error), failed=True)
        return await self._elicitation.follow(call, ctx, params)

    async def _start(self, arguments: Arguments) -> Call:
        if isinstance(arguments, RunCode):
            return await self._calls.start("code", partial(run_cell, self._box, arguments), self._box.interrupt_code)
        queue, interrupt = ("shell", self._bash.interrupt) if isinstance(arguments, Run) else ("files", None)
        return await self._calls.start(queue, lambda call: self._perform(call, arguments), interrupt)

    def _perform(self, call: Call, arguments: Arguments) -> types.CallToolResult:
        failed = False
        try:
            match arguments:
                case Run():
                    text, failed = self._run(call, arguments)
                case Read():
                    text = self._files.read(arguments.path, arguments.offset, arguments.limit)
                case Write():
                    text = self._files.write(call, arguments.path, arguments.content)
                case Edit():
                    text = self._files.edit(call, arguments.path, arguments.old_text, arguments.new_text)
        except (KidgloveError, OSError, ValueError) as error:
            text, failed = str(error), True
        return _result("\n".join([text, *dict.fromkeys(call.remarks)]), failed=failed)

    def _run(self, call: Call, run: Run) -> tuple[str, bool]:
        result = self._bash._run(run.command, run.timeout, _access(run), interruption=call.cancelled)
        return self._bash.describe(result), result.exit_code != 0


def _access(run: Run) -> Access | None:
    if isinstance(run, RunWithAccess) and (run.read or run.write or run.hosts or run.git_commit or run.unsandboxed):
        return Access(run.read, run.write, run.hosts, run.git_commit, run.unsandboxed, run.reason)
    return None


def _result(text: str, *, failed: bool) -> types.CallToolResult:
    encodable = text.encode(errors="replace").decode()  # A file's name need not be UTF-8.
    return types.CallToolResult(content=[types.TextContent(text=encodable)], is_error=failed)
