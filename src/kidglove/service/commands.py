"""A command outlives the request that started it, and any number of clients may listen to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from kidglove.sandbox.results import Result
from kidglove.sandbox.rpc.client import output_in
from kidglove.sandbox.rpc.messages import Answer
from kidglove.service.problems import Problem, explained

_BACKLOG = 8
_LARGEST_PIECE = 1 << 18
# A client's own timer starts before ours, so its next command can arrive while the last is still being killed.
_TIMER_LEAD = 0.5
_TIME_TO_DIE = 3.0


@dataclass(frozen=True)
class Command:
    argv: list[str]
    cwd: str | None
    env: dict[str, str] = field(repr=False)  # its own, without the sandbox's
    user: str | None
    timeout: float | None
    has_input: bool
    terminal: tuple[int, int] | None  # rows and columns
    tag: str | None


@dataclass(frozen=True)
class Output:
    stream: str  # "stdout" or "stderr"
    data: bytes


News = Output | Result | Problem


class Listener:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[News] = asyncio.Queue()
        self.has_room = asyncio.Event()
        self.has_room.set()

    def tell(self, news: News) -> None:
        self._queue.put_nowait(news)
        if self._queue.qsize() >= _BACKLOG:
            self.has_room.clear()

    async def hear(self) -> News:
        news = await self._queue.get()
        self.has_room.set()
        return news


@dataclass(eq=False)
class Started:
    """It waits for its slowest listener. With none, its output is dropped."""

    ref: int
    pid: int
    command: Command
    was_killed: bool = False  # though its last output may still be on its way

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.command.timeout if self.command.timeout else None
        self._listeners: set[Listener] = set()
        self._ended = asyncio.Event()

    def listen(self) -> Listener:
        self._listeners.add(listener := Listener())
        return listener

    def leave(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        listener.has_room.set()

    async def follow(self, answer: Answer, fetch: Callable[[], Awaitable[Answer]]) -> Result | Problem:
        """Pass its output on, from the answer that started it, and return how it ended."""
        try:
            while True:
                for piece in _pieces(answer):
                    for listener in self._listeners:
                        listener.tell(piece)
                    for listener in list(self._listeners):
                        await listener.has_room.wait()
                if ending := answer.table("ending"):
                    return ending.result()
                answer = await fetch()
        except Exception as error:
            return explained(error)

    def end(self, last: Result | Problem) -> None:
        self._ended.set()
        for listener in self._listeners:
            listener.tell(last)

    async def wait_if_timed_out(self) -> None:
        if self._deadline and time.monotonic() > self._deadline - _TIMER_LEAD:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _TIME_TO_DIE)
            self._deadline = None


def _pieces(answer: Answer) -> Iterator[Output]:
    for stream, data in output_in(answer):
        for start in range(0, len(data), _LARGEST_PIECE):
            yield Output(stream, data[start : start + _LARGEST_PIECE])
