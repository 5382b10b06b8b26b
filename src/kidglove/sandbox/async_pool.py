"""The pool, for asyncio. A caller who waits takes no thread."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Generator, Sequence
from contextlib import suppress
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from kidglove.errors import SandboxError
from kidglove.sandbox.asynchronous import AsyncSandbox
from kidglove.sandbox.pool import Deadline, Pool
from kidglove.sandbox.pool_state import Ticket
from kidglove.sandbox.threads import on_thread

if TYPE_CHECKING:
    from kidglove.policy.model import Policy
    from kidglove.sandbox.validation import Command, Path
    from kidglove.storage.layers.snapshots import Snapshot


class AsyncPool:
    """`Pool`, with coroutines. It starts on `async with` or `await`. A cancelled claim takes no place."""

    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        snapshot: Snapshot | str | None = None,
        setup: str | Sequence[Command] = (),
        size: int = 4,
        max_size: int | None = None,
        cluster: str | None = None,
    ) -> None:
        self._make = partial(
            Pool, workspace, policy, snapshot=snapshot, setup=setup, size=size, max_size=max_size, cluster=cluster
        )
        self._started: Pool | None = None
        self._starting = asyncio.Lock()

    @property
    def _pool(self) -> Pool:
        if self._started is None:
            raise SandboxError("the pool has not started: use `async with AsyncPool() as pool`")
        return self._started

    @property
    def ready(self) -> int:
        return self._pool.ready

    def claim(self, timeout: float | str | None = None) -> _Claim:
        """Use it as `async with pool.claim() as box`, or await it."""
        return _Claim(self._claim(timeout))

    async def _claim(self, timeout: float | str | None) -> AsyncSandbox:
        if claim_on_cluster := getattr(self._pool, "_claim_on_loop", None):
            return AsyncSandbox._around(await claim_on_cluster(timeout))
        state, deadline = self._pool._state, Deadline(timeout)
        loop, called = asyncio.get_running_loop(), asyncio.Semaphore(0)

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(called.release)

        ticket = Ticket(wake)
        try:
            state.join(ticket)
            while True:
                await asyncio.sleep(0)  # An offer that was made at once arrives now, so a timeout of 0 can see it.
                try:
                    async with asyncio.timeout(deadline.left):
                        await called.acquire()
                except TimeoutError:
                    raise deadline.missed(state) from None
                if box := await on_thread(partial(state.collect, ticket), lambda late: late and late.close()):
                    return AsyncSandbox._around(box)
        except BaseException:
            state.withdraw(ticket)
            raise

    async def update(
        self,
        workspace: Path | EllipsisType | None = ...,
        policy: Policy | EllipsisType | None = ...,
        *,
        snapshot: Snapshot | str | EllipsisType | None = ...,
        setup: str | Sequence[Command] | EllipsisType = ...,
    ) -> None:
        await on_thread(partial(self._pool.update, workspace, policy, snapshot=snapshot, setup=setup))

    async def close(self) -> None:
        async with self._starting:
            if self._started:
                await on_thread(self._started.close)

    def __await__(self) -> Generator[Any, None, AsyncPool]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncPool:
        async with self._starting:
            if self._started is None:
                self._started = await on_thread(self._make, lambda late: late.close())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Claim(Coroutine[Any, Any, AsyncSandbox]):
    """A coroutine, as `create_task` demands, that also works in `async with`."""

    def __init__(self, claiming: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._claiming = claiming

    def send(self, value: Any) -> Any:
        return self._claiming.send(value)

    def throw(self, *error: Any) -> Any:
        return self._claiming.throw(*error)

    def close(self) -> None:
        self._claiming.close()

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._claiming.__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._box = await self._claiming
        return self._box

    async def __aexit__(self, *_: object) -> None:
        await self._box.close()
