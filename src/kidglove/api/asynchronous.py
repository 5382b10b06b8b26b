"""The sandbox, for asyncio. Each call runs the synchronous code on a thread of its own.

A pool would not do: a few long commands would use it up, and the call that ends them would wait for ever.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from kidglove.api.job import Job, run_to_end
from kidglove.api.process import Process
from kidglove.api.results import Denial, Pty, Result
from kidglove.api.sandbox import Sandbox
from kidglove.errors import SandboxError
from kidglove.policy.model import Policy

if TYPE_CHECKING:
    from kidglove.api.requests import Command, Path

T = TypeVar("T")


def _on_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="kidglove-async", daemon=True).start()
    return future


async def _call(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """If the caller is cancelled, `undo` gets what the work went on to make."""
    future = _on_thread(work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            _on_thread(lambda: undo(future.result()))
        raise


class AsyncProcess:
    """`Process`, with coroutines."""

    def __init__(self, process: Process) -> None:
        self._process = process

    async def output(self) -> AsyncIterator[tuple[str, bytes]]:
        process = self._process
        process._set_pace(by_reader=True)
        try:
            # The thread only waits, and the piece is taken here, so that a cancelled read loses nothing.
            while await _call(process._await_output):
                while piece := process._take_output():
                    yield piece
        finally:
            process._set_pace(by_reader=False)

    async def write(self, data: bytes | str) -> None:
        self._process._stop_own_reading()
        await _call(lambda: self._process.write(data))

    async def close_stdin(self) -> None:
        await _call(self._process.close_stdin)

    async def resize(self, rows: int, columns: int) -> None:
        await _call(lambda: self._process.resize(rows, columns))

    async def send_signal(self, number: int) -> None:
        await _call(lambda: self._process.send_signal(number))

    async def kill(self) -> None:
        await _call(self._process.kill)

    def poll(self) -> Result | None:
        return self._process.poll()

    async def wait(self, timeout: float | None = None) -> Result:
        self._process._stop_own_reading()
        return await _call(lambda: self._process.wait(timeout))

    async def __aenter__(self) -> AsyncProcess:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()


class AsyncSandbox:
    """`Sandbox`, with coroutines. It starts on `async with` or `await`. Cancelling `run` kills the command."""

    def __init__(self, workspace: Path | None = None, policy: Policy | None = None, *, keep_home: bool = False) -> None:
        self._make = lambda: Sandbox(workspace, policy, keep_home=keep_home)
        self._started: Sandbox | None = None

    @property
    def _box(self) -> Sandbox:
        if self._started is None:
            raise SandboxError("the sandbox has not started: use `async with AsyncSandbox() as box`")
        return self._started

    @property
    def workspace(self) -> str:
        return self._box.workspace

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        setup: bool = False,
    ) -> Result:
        core = self._box._core
        job = await _call(
            lambda: Job(core, command, stdin=stdin, env=env, cwd=cwd, timeout=timeout, setup=setup), Job.abandon
        )
        try:
            return await _call(lambda: run_to_end(job))
        except asyncio.CancelledError:
            with suppress(SandboxError):
                await _call(job.kill)
            raise

    async def start(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        stdout: int | None = None,
        stderr: int | None = None,
        setup: bool = False,
    ) -> AsyncProcess:
        def start() -> Process:
            return self._box.start(
                command,
                env=env,
                cwd=cwd,
                timeout=timeout,
                pty=pty,
                merge_stderr=merge_stderr,
                stdout=stdout,
                stderr=stderr,
                setup=setup,
            )

        return AsyncProcess(await _call(start, Process.kill))

    async def publish(self, port: int, host_port: int | None = None) -> int:
        return await _call(lambda: self._box.publish(port, host_port))

    async def read_file(self, path: Path) -> bytes:
        return await _call(lambda: self._box.read_file(path))

    async def write_file(self, path: Path, content: bytes | str) -> None:
        await _call(lambda: self._box.write_file(path, content))

    async def close(self) -> list[Denial]:
        return await _call(self._started.close) if self._started else []

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        if self._started is None:
            self._started = await _call(self._make, Sandbox.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
