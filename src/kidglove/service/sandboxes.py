"""One sandbox as the service holds it, and one stretch of its running."""

from __future__ import annotations

import asyncio
import enum
import time
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from kidglove.service.commands import Listener, Started
from kidglove.service.problems import Problem, not_running
from kidglove.service.records import SandboxRecord
from kidglove.service.runner import Command, Exit, Runner, Usage
from kidglove.service.telemetry import Telemetry
from kidglove.service.watchers import Watcher

_REMEMBERED_SAMPLES = 720
MOST_VISITS = 256


class State(enum.Enum):
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    GONE = "gone"


class Held:
    """Its state changes only with `changing` held, except that a kill marks it GONE at once."""

    def __init__(self, record: SandboxRecord, state: State) -> None:
        self.record = record
        self.state = state
        self.changing = asyncio.Lock()
        self.run: Run | None = None
        self.samples: deque[tuple[float, float, Usage]] = deque(maxlen=_REMEMBERED_SAMPLES)  # time, per cent, usage

    @property
    def is_gone(self) -> bool:
        return self.state is State.GONE

    def become(self, state: State) -> None:
        if not self.is_gone:
            self.state = state

    async def settle(self) -> None:
        while self.state in (State.STARTING, State.PAUSING):
            async with self.changing:
                pass

    def end_run(self) -> None:
        if self.run:
            self.run.end()
            self.run = None


class Run:
    """From a start or a resume until a pause or a kill."""

    def __init__(self, held: Held, runner: Runner, telemetry: Telemetry) -> None:
        self.held = held
        self.id = held.record.id
        self.runner = runner
        self.began = time.time()
        self.commands: list[Started] = []
        self.watchers: dict[str, Watcher] = {}
        self.opened: dict[int, object] = {}  # by handle, for `Sandbox(server=...)`
        self._telemetry = telemetry
        self._visits = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def confirm(self) -> None:
        """Call before telling a client that something was done: a pause's snapshot may have been taken without it."""
        await self.held.settle()
        if self.held.run is not self:
            raise not_running()

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Anyone may visit a public port, and must leave the owner room for commands and files."""
        if self._visits >= MOST_VISITS:
            raise Problem(429, f"a sandbox's ports can have {MOST_VISITS} connections at once", retry_after=1)
        self._visits += 1
        try:
            yield
        finally:
            self._visits -= 1

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It is cancelled when the run ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def start(self, command: Command, tag: str | None, own_env: dict[str, str]) -> tuple[Started, Listener]:
        for earlier in list(self.commands):
            await earlier.wait_if_timed_out()
        started = Started(*await self.runner.start(self.id, command), command, tag, own_env)
        if self.held.run is not self:
            raise not_running()
        self.commands.append(started)
        self.spawn(self._follow(started))
        return started, started.listen()

    def end(self) -> None:
        for task in self._tasks:
            task.cancel()
        for started in self.commands:
            started.end(not_running())
        self.commands.clear()

    async def _follow(self, started: Started) -> None:
        last = await started.follow(lambda: self.runner.output(self.id, started.handle))
        await self.runner.release(self.id, started.handle)
        try:
            await self.confirm()
        except Problem:
            return  # `end` has told the listeners.
        self.commands.remove(started)
        started.end(last)
        for denial in last.denials if isinstance(last, Exit) else ():
            self._telemetry.refused(denial.kind, str(denial), self.held.record.tenant, self.id)
