"""One outside server, as its only client. That client offers it nothing: no sampling, roots or elicitation."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, types
from mcp.shared.message import SessionMessage

from kidglove.network.broker.server_launch import FOLDER, Launch
from kidglove.network.scrub import forms, scrub

MOST_MESSAGE_BYTES = 16 << 20
_MOST_PAGES = 100
_START_TIMEOUT = 120  # `npx` or `docker` may have to fetch it
_CALL_TIMEOUT = 600

SHORTEST_SECRET = 4
_SWITCHES = ("true", "false")


class Upstream:
    """Starts the server when it is first needed, and again if it has ended. Fails only with MCPError."""

    def __init__(self, launch: Launch, tasks: TaskGroup) -> None:
        self._launch = launch
        self._tasks = tasks
        self._starting = asyncio.Lock()
        self._running: _Connection | None = None

    async def tools(self) -> list[types.Tool]:
        found: list[types.Tool] = []
        cursor = None
        async with self._client() as client:
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                found += page.tools
                if not (cursor := page.next_cursor):
                    return found
        raise self._failure(f"lists more than {_MOST_PAGES} pages of tools")

    async def call(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        async with self._client() as client:
            return await client.call_tool(name, arguments)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        async with self._starting:
            if self._running is None or self._running.problem:
                starting = _Connection(self._launch)
                if not await self._tasks.start(starting.run):
                    raise self._failure("did not start: the user can run its command by hand to see why")
                self._running = starting
            connection = self._running
        try:
            yield connection.client
        except Exception as error:
            if isinstance(error, MCPError) and not connection.problem:
                raise  # the server's own, which was scrubbed on arrival
            raise self._failure(connection.problem or "gave an answer that cannot be passed on") from None

    def _failure(self, what: str) -> MCPError:
        return MCPError(types.INTERNAL_ERROR, f"the {self._launch.server.name} server {what}")


class _Connection:
    """The SDK's own stdio transport is not used: it adds to the environment, and reads lines of any length."""

    def __init__(self, launch: Launch) -> None:
        self.problem: str | None = None
        self.client = Client(
            self._transport(), cache=None, validate_tool_results=False, read_timeout_seconds=_CALL_TIMEOUT
        )
        self._launch = launch
        self._conceal = Concealer({name: launch.environment[name] for name in launch.server.env})
        self._ended = asyncio.Event()

    async def run(self, *, task_status: TaskStatus[bool]) -> None:
        """Reports whether it started, and goes on until the server ends."""
        has_started = False
        with suppress(Exception), anyio.move_on_after(_START_TIMEOUT) as scope:
            async with self.client:
                scope.deadline = float("inf")
                has_started = True
                task_status.started(True)
                await self._ended.wait()
        self.problem = self.problem or "was cut off"
        if not has_started:
            task_status.started(False)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        process = await asyncio.create_subprocess_exec(
            *self._launch.argv,
            cwd=FOLDER,
            env=self._launch.environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,  # Servers log their keys.
            start_new_session=True,
            limit=MOST_MESSAGE_BYTES,
        )
        arriving, received = anyio.create_memory_object_stream[SessionMessage]()
        sent, leaving = anyio.create_memory_object_stream[SessionMessage]()

        async def read(source: asyncio.StreamReader) -> None:
            with arriving:
                try:
                    while line := await source.readline():
                        if message := self._parse(line):
                            await arriving.send(message)
                    self.problem = "ended without answering. The next call starts it again"
                except ValueError:
                    self.problem = f"sent more than {MOST_MESSAGE_BYTES >> 20} MiB at once: ask it for less"
                finally:
                    self._ended.set()

        async def write(target: asyncio.StreamWriter) -> None:
            async for each in leaving:
                with suppress(ConnectionError):  # `read` finds that it has ended.
                    target.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                    await target.drain()

        assert process.stdin and process.stdout
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read, process.stdout)
                tasks.start_soon(write, process.stdin)
                yield received, sent
                tasks.cancel_scope.cancel()
        finally:
            process.stdin.close()
            if process.returncode is None:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _parse(self, line: bytes) -> SessionMessage | None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            return None  # such as a banner
        if isinstance(message, types.JSONRPCResponse):
            message.result = self._conceal(message.result)
        elif isinstance(message, types.JSONRPCError):
            message.error.message = self._conceal(message.error.message)
            message.error.data = self._conceal(message.error.data)
        return SessionMessage(message)


# Taking a server's secrets out of what it says.


class Concealer:
    """Works on parsed JSON, so that no way of escaping a character gets a value past it."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._replacements: dict[bytes, bytes] = {}
        for name, value in variables.items():
            secret = value.strip()
            if len(secret) >= SHORTEST_SECRET and secret.lower() not in _SWITCHES:
                self._replacements |= forms(os.fsencode(secret), f"concealed_{name}".encode())

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._text(value)
        if type(value) in (int, float) and (text := self._text(str(value))) != str(value):
            return text
        return value

    def _text(self, text: str) -> str:
        return scrub(text.encode(errors="replace"), self._replacements).decode(errors="replace")
