"""The actor that owns one node's share of a pool."""

from __future__ import annotations

import asyncio
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from kidglove import AsyncPool, AsyncSandbox, Denial, Policy, Pty, SandboxError
from kidglove.sandbox.hosting import on_thread
from kidglove.sandbox.local.job import Job
from kidglove.sandbox.remote.transport import Ended, Message
from kidglove.sandbox.sizing import MOST_SANDBOXES
from kidglove.service.fleet.host import MOST_CALLS, Host
from kidglove.service.fleet.parcels import Parcel
from kidglove.service.fleet.shield import shielded
from kidglove.service.local.hosted import Running
from kidglove.service.runner import Output

Facts = tuple[str, int]  # a sandbox's workspace, and its output limit


class PoolHost(Host):
    """The driver names each sandbox, so that it can close one whose making it did not wait for."""

    def __init__(self) -> None:
        super().__init__()
        self._pool: AsyncPool | None = None
        self._edition = ""
        self._sizes = 0, 1
        self._boxes: dict[str, AsyncSandbox] = {}
        self._awaited: set[str] = set()
        self._commands: dict[str, dict[int, Running]] = {}
        self._handles = itertools.count(1)
        self._threads = ThreadPoolExecutor(MOST_CALLS)

    async def open(self, edition: str, policy: Policy, parcel: Parcel | None) -> None:
        """In place of any pool that it has."""
        snapshot = await self.unpack(parcel) if parcel else None
        policy = await on_thread(lambda: shielded(policy))
        fresh = await AsyncPool(policy=policy, snapshot=snapshot, size=0, max_size=MOST_SANDBOXES)
        spent, self._pool, self._edition = self._pool, fresh, edition
        await self.resize(*self._sizes)
        if spent:
            await spent.close()

    async def resize(self, warm: int, most: int) -> None:
        self._sizes = warm, most
        if self._pool:
            state = self._pool._pool._state
            state.sizing.least, state.sizing.most = warm, most
            state._ring()

    async def ready(self) -> int:
        return self._pool.ready if self._pool else 0

    async def stop(self) -> None:
        """Claimed sandboxes run on."""
        if self._pool:
            await self._pool.close()

    async def claim(self, name: str, edition: str) -> Facts | None:
        """None if its pool is of another edition."""
        if self._pool is None or edition != self._edition:
            return None
        try:
            return await self._adopt(name, self._pool.claim())
        except SandboxError:
            if edition == self._edition:
                raise
            return None

    async def fork(self, name: str, twin: str) -> Facts:
        return await self._adopt(twin, self._box(name).fork())

    async def close(self, name: str) -> list[Denial]:
        self._awaited.discard(name)
        self._commands.pop(name, None)
        box = self._boxes.pop(name, None)
        return await box.close() if box else []

    async def run(self, name: str, command: str | list[str], cwd: str | None, **options: Any) -> tuple[object, ...]:
        """The fields of a Result. It takes one thread that is there already, where `AsyncSandbox` starts two."""
        box = self._box(name)._box
        started: Future[Job] = Future()

        def work() -> tuple[object, ...]:
            return tuple(box._invocation(command, cwd, None).run(started.set_result, **options)._asdict().values())

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except asyncio.CancelledError:
            started.add_done_callback(lambda job: self._threads.submit(job.result().kill))
            raise

    async def read_file(self, name: str, path: str, user: str | int | None) -> bytes:
        return await self._box(name).read_file(path, user=user)

    async def write_file(self, name: str, path: str, content: bytes, user: str | int | None) -> None:
        await self._box(name).write_file(path, content, user=user)

    async def snapshot(self, name: str, memory: bool) -> Parcel:
        return await self.pack(await self._box(name).snapshot(memory=memory))

    async def reset(self, name: str, parcel: Parcel | None) -> None:
        await self._box(name).reset(await self.unpack(parcel) if parcel else None)

    async def exchange(self, operation: str, fields: Message, data: bytes) -> tuple[Message, bytes]:
        """The calls that a `RemoteJob` makes."""
        box, commands = self._box(fields["sandbox"]), self._commands[fields["sandbox"]]
        if operation == "start":
            commands[handle := next(self._handles)] = await _started(box, fields)
            return {"handle": handle}, b""
        if (running := commands.get(fields["handle"])) is None:
            raise Ended("the command has ended")
        match operation:
            case "output":
                if isinstance(news := await running.output(), Output):
                    return {"pieces": [{"stream": news.stream, "size": len(news.data)}]}, news.data
                commands.pop(fields["handle"], None)
                ending = {"exit_code": news.code, "limit": news.limit, "duration": float(news.duration)}
                return {"pieces": [], "ending": ending | {"denials": [each._asdict() for each in news.denials]}}, b""
            case "input":
                await running.write(data)
            case "end_input":
                await running.finish()
            case "resize":
                await running.process.resize(fields["rows"], fields["columns"])
            case "signal":
                await running.process.send_signal(fields["signal"])
            case "kill":
                await running.process.kill()
            case "abandon":
                await commands.pop(fields["handle"]).process.kill()
            case _:
                raise SandboxError(f"a node does not know the call {operation}")
        return {}, b""

    async def _adopt(self, name: str, making: Any) -> Facts:
        self._awaited.add(name)
        try:
            box: AsyncSandbox = await making
            if name not in self._awaited:
                await box.close()
                raise Ended("the sandbox is closed")
        finally:
            self._awaited.discard(name)
        self._boxes[name], self._commands[name] = box, {}
        return box.workspace, box._box._handle.runtime.limits.output or 0

    def _box(self, name: str) -> AsyncSandbox:
        if name not in self._boxes:
            raise Ended("the sandbox is closed")
        return self._boxes[name]


async def _started(box: AsyncSandbox, fields: Message) -> Running:
    process = await box.start(
        fields["script"] if "script" in fields else fields["argv"],
        pty=Pty(**fields["pty"]) if fields["pty"] else False,
        **{name: fields[name] for name in ("env", "cwd", "timeout", "merge_stderr", "user")},
    )
    if not fields["has_input"]:
        with suppress(BrokenPipeError):
            await process.close_stdin()
    return Running(process)
