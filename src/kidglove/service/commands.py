"""A command outlives the request that started it, and any number of clients may listen to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from kidglove.service.problems import Problem, explained
from kidglove.service.runner import Command, Exit, Output

_BACKLOG = 8
# A client's own timer starts before ours, so its next command can arrive while the last is still being killed.
_TIMER_LEAD = 0.5
_TIME_TO_DIE = 3.0

News = Output | Exit | Problem


class Listener:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[News] = asyncio.Queue()
        self.has_room = asyncio.Event()
        self.has_room.set()

    def tell(self, news: News) -> None:
        self._queue.put_nowait(news)
        if self._queue.qsize() >= _BACKLOG:
            self.has_room.clear()

    @property
    def has_news(self) -> bool:
        return not self._queue.empty()

    async def hear(self) -> News:
        news = await self._queue.get()
        self.has_room.set()
        return news


@dataclass(eq=False)
class Started:
    """It waits for its slowest listener. With none, its output is dropped."""

    handle: int
    pid: int
    command: Command
    tag: str | None
    own_env: dict[str, str]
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

    async def follow(self, next_news: Callable[[], Awaitable[Output | Exit]]) -> Exit | Problem:
        """Pass its output on, and return how it ended."""
        try:
            while isinstance(news := await next_news(), Output):
                for listener in self._listeners:
                    listener.tell(news)
                for listener in list(self._listeners):
                    await listener.has_room.wait()
        except Exception as error:
            return explained(error)
        return news

    def end(self, last: Exit | Problem) -> None:
        self._ended.set()
        for listener in self._listeners:
            listener.tell(last)

    async def wait_if_timed_out(self) -> None:
        if self._deadline and time.monotonic() > self._deadline - _TIMER_LEAD:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _TIME_TO_DIE)
            self._deadline = None
