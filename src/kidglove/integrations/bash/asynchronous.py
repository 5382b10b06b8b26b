"""The bash tool, for asyncio. Each call runs the synchronous code on a thread."""

import asyncio
from collections.abc import Callable
from typing import Any, Self, TypeVar

from kidglove.approval.questions import Access
from kidglove.integrations.bash.tool import BashTool
from kidglove.sandbox.asynchronous import AsyncSandbox
from kidglove.sandbox.results import Result
from kidglove.sandbox.threads import on_thread, start_thread

T = TypeVar("T")

_INTERRUPT_AGAIN = 0.1  # seconds. The first may come before the command has begun.


class AsyncBashTool:
    """`BashTool`, with coroutines. Cancelling a call ends its command, and keeps the shell."""

    def __init__(self, sandbox: AsyncSandbox, *, timeout: float | str = 120, max_output: int = 30_000) -> None:
        if not isinstance(sandbox, AsyncSandbox):
            raise TypeError(f"the bash tool takes a Sandbox, or here an AsyncSandbox, not {type(sandbox).__name__}")
        self._tool = BashTool(sandbox._box, timeout=timeout, max_output=max_output)
        self._turn = asyncio.Lock()  # so that a call that is cancelled while it waits interrupts no other

    async def run(
        self,
        command: str,
        timeout: float | str | None = None,
        access: Access | None = None,
        *,
        input: str | None = None,
    ) -> Result:
        return await self._in_turn(lambda: self._tool.run(command, timeout, access, input=input))

    async def send(self, input: str, timeout: float | str | None = None) -> Result:
        return await self._in_turn(lambda: self._tool.send(input, timeout))

    @property
    def is_waiting(self) -> bool:
        return self._tool.is_waiting

    async def interrupt(self) -> None:
        await on_thread(self._tool.interrupt)

    async def restart(self) -> None:
        await self._in_turn(self._tool.restart)

    def describe(self, result: Result) -> str:
        return self._tool.describe(result)

    def definition(self, api: str) -> dict[str, Any]:
        return self._tool.definition(api)

    async def call(self, tool_call: object) -> dict[str, Any]:
        return await self._in_turn(lambda: self._tool.call(tool_call))

    async def close(self) -> None:
        await on_thread(self._tool.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_turn(self, work: Callable[[], T]) -> T:
        async with self._turn:
            running = asyncio.wrap_future(start_thread(work))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                while not running.done():
                    await self.interrupt()
                    await asyncio.wait([running], timeout=_INTERRUPT_AGAIN)
                running.exception()  # which nobody will come to fetch
                raise
