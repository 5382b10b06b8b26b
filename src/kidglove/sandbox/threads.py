"""Awaiting synchronous work. Each call has a thread of its own.

A pool would not do: a few long commands would use it up, and the call that ends them would wait for ever.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_background(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"kidglove-{name}", daemon=True)
    thread.start()
    return thread


def start_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    in_background("async", call)
    return future


async def on_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """If the caller is cancelled, `undo` gets what the work went on to make."""
    future = start_thread(work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            start_thread(lambda: undo(future.result()))
        raise


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether it was set in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def setter(event: asyncio.Event) -> Callable[[], None]:
    """A function by which any thread can set it. Call this on the event's loop, and look for news after clearing it."""
    loop = asyncio.get_running_loop()

    def set_soon() -> None:
        if not event.is_set():  # Waking the loop is a system call.
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(event.set)

    return set_soon
