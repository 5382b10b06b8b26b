"""The sandbox, for asyncio. Each call runs the synchronous code on a thread."""

from __future__ import annotations

import asyncio
import builtins
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from kidglove.approval.questions import Access, Approver
from kidglove.errors import SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.handle import Invocation
from kidglove.sandbox.process import Job, Process
from kidglove.sandbox.results import Denial, FileInfo, Pty, Result
from kidglove.sandbox.sandbox import Sandbox
from kidglove.sandbox.threads import on_thread, start_thread
from kidglove.sandbox.validation import Command, Path
from kidglove.storage.layers.snapshots import Snapshot
from kidglove.storage.undo.actions import HistoryEntry

if TYPE_CHECKING:
    from kidglove.sandbox.interpreter import Execution, Output


def _on_loop(callback: Callable[..., Any] | None, loop: asyncio.AbstractEventLoop) -> Callable[..., Any] | None:
    """A coroutine runs on the caller's loop. A plain function stays on the thread, where it may block."""
    if not callable(callback):
        return callback

    def call(*arguments: object) -> object:
        given = callback(*arguments)
        if not inspect.isawaitable(given):
            return given

        async def wait() -> object:
            return await given

        return asyncio.run_coroutine_threadsafe(wait(), loop).result()

    return call


async def _run(invocation: Invocation, **options: Any) -> Result:
    started: Future[Job] = Future()
    try:
        return await on_thread(lambda: invocation.run(started.set_result, **options))
    except asyncio.CancelledError:
        if started.done():
            with suppress(SandboxError):
                await on_thread(lambda: _kill(started))
        else:
            started.add_done_callback(lambda _: start_thread(lambda: _kill(started)))
        raise


def _kill(started: Future[Job]) -> None:
    started.result().control("kill", limit=None)


def _give_up(invocation: Invocation | None) -> None:
    if invocation:
        invocation.close()


class AsyncProcess:
    """`Process`, with coroutines."""

    def __init__(self, process: Process) -> None:
        self._process = process

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def output(self) -> AsyncIterator[tuple[str, bytes]]:
        process = self._process
        process._set_pace(by_reader=True)
        try:
            # The thread only waits, and the piece is taken here, so that a cancelled read loses nothing.
            while await on_thread(process._await_output):
                while piece := process._take_output():
                    yield piece
        finally:
            process._set_pace(by_reader=False)

    async def write(self, data: bytes | str) -> None:
        self._process._stop_own_reading()
        await on_thread(lambda: self._process.write(data))

    async def close_stdin(self) -> None:
        await on_thread(self._process.close_stdin)

    async def resize(self, rows: int, columns: int) -> None:
        await on_thread(lambda: self._process.resize(rows, columns))

    async def send_signal(self, number: int) -> None:
        await on_thread(lambda: self._process.send_signal(number))

    async def kill(self) -> None:
        await on_thread(self._process.kill)

    def poll(self) -> Result | None:
        return self._process.poll()

    async def wait(self, timeout: float | None = None) -> Result:
        self._process._stop_own_reading()
        return await on_thread(lambda: self._process.wait(timeout))

    async def __aenter__(self) -> AsyncProcess:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()


class AsyncSandbox:
    """`Sandbox`, with coroutines. It starts on `async with` or `await`. Cancelling `run` kills the command."""

    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        review: bool = False,
        snapshot: Snapshot | str | None = None,
        keep_home: bool = False,
        approver: Approver | None = None,
        server: str | None = None,
    ) -> None:
        self._make = partial(
            Sandbox, workspace, policy, review=review, snapshot=snapshot, keep_home=keep_home, server=server
        )
        self._approver = approver
        self._started: Sandbox | None = None

    @staticmethod
    async def attach(id: str, server: str | None = None) -> AsyncSandbox:
        return async_sandbox_for(await on_thread(lambda: Sandbox.attach(id, server), lambda late: late.close()))

    @property
    def _box(self) -> Sandbox:
        if self._started is None:
            raise SandboxError("the sandbox has not started: use `async with AsyncSandbox() as box`")
        return self._started

    @property
    def id(self) -> str:
        return self._box.id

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
        user: str | int | None = None,
        access: Access | None = None,
    ) -> Result:
        box = self._box
        invocation: Invocation | None = await on_thread(lambda: box._handle.invoke(command, cwd, access), _give_up)
        while invocation:
            result = await _run(invocation, stdin=stdin, env=env, timeout=timeout, setup=setup, user=user)
            invocation = await on_thread(partial(invocation.retry, result), _give_up) if result.denials else None
        return result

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
        user: str | int | None = None,
        access: Access | None = None,
    ) -> AsyncProcess:
        box = self._box
        # Two steps, so that a command whose caller gave up during the question never starts.
        invocation = await on_thread(lambda: box._handle.invoke(command, cwd, access), _give_up)
        launch = partial(
            invocation.launch,
            box,
            env=env,
            timeout=timeout,
            pty=pty,
            merge_stderr=merge_stderr,
            stdout=stdout,
            stderr=stderr,
            setup=setup,
            user=user,
        )
        return AsyncProcess(await on_thread(launch, Process.kill))

    async def run_code(
        self, code: str, *, timeout: float | str | None = None, on_output: Callable[[Output], object] | None = None
    ) -> Execution:
        """Cancelling it interrupts the code. `on_output` may be a coroutine function."""
        box, told = self._box, _on_loop(on_output, asyncio.get_running_loop())
        try:
            return await on_thread(lambda: box.run_code(code, timeout=timeout, on_output=told))
        except asyncio.CancelledError:
            start_thread(box.interrupt_code)
            raise

    async def interrupt_code(self) -> None:
        await on_thread(self._box.interrupt_code)

    async def publish(self, port: int, host_port: int | None = None) -> int:
        return await on_thread(lambda: self._box.publish(port, host_port))

    async def read_file(self, path: Path, *, user: str | int | None = None) -> bytes:
        return await on_thread(lambda: self._box.read_file(path, user=user))

    async def stream_file(self, path: Path, *, user: str | int | None = None) -> AsyncIterator[bytes]:
        pieces = self._box.stream_file(path, user=user)
        try:
            while piece := await on_thread(lambda: next(pieces, b""), lambda _: pieces.close()):
                yield piece
        except GeneratorExit:
            start_thread(pieces.close)
            raise

    async def write_file(
        self, path: Path, content: bytes | str | BinaryIO, *, mode: int | None = None, user: str | int | None = None
    ) -> None:
        await on_thread(lambda: self._box.write_file(path, content, mode=mode, user=user))

    async def stat(self, path: Path, *, user: str | int | None = None) -> FileInfo:
        return await on_thread(lambda: self._box.stat(path, user=user))

    async def list(self, path: Path = ".", *, recursive: bool = False, user: str | int | None = None) -> list[FileInfo]:
        return await on_thread(lambda: self._box.list(path, recursive=recursive, user=user))

    async def upload(self, folder: Path, path: Path, *, user: str | int | None = None) -> None:
        await on_thread(lambda: self._box.upload(folder, path, user=user))

    async def download(self, path: Path, folder: Path, *, user: str | int | None = None) -> builtins.list[str]:
        return await on_thread(lambda: self._box.download(path, folder, user=user))

    async def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        return await on_thread(lambda: self._box.snapshot(name, memory=memory))

    async def reset(self, snapshot: Snapshot | str | None = None) -> None:
        await on_thread(lambda: self._box.reset(snapshot))

    async def fork(self) -> AsyncSandbox:
        return async_sandbox_for(await on_thread(self._box.fork, lambda late: late.close()))

    async def diff(self) -> bytes:
        return await on_thread(self._box.diff)

    async def apply(self, paths: Sequence[Path] = ()) -> builtins.list[str]:
        return await on_thread(lambda: self._box.apply(paths))

    async def history(self) -> builtins.list[HistoryEntry]:
        return await on_thread(self._box.history)

    async def undo(
        self, id: str | None = None, paths: Sequence[Path] = (), *, force: bool = False
    ) -> builtins.list[str]:
        return await on_thread(lambda: self._box.undo(id, paths, force=force))

    async def close(self) -> builtins.list[Denial]:
        return await on_thread(self._started.close) if self._started else []

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        if self._started is None:
            approver = _on_loop(self._approver, asyncio.get_running_loop())
            self._started = await on_thread(lambda: self._make(approver=approver), lambda late: late.close())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def async_sandbox_for(box: Sandbox) -> AsyncSandbox:
    wrapper = AsyncSandbox()
    wrapper._started = box
    return wrapper


def sandbox_in(wrapper: AsyncSandbox) -> Sandbox:
    return wrapper._box
