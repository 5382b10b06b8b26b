"""Awaiting synchronous work. Each call has a thread of its own.

A pool would not do: a few long commands would use it up, and the call that ends them would wait for ever.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="kidglove-async", daemon=True).start()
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
