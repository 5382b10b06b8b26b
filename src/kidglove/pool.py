"""Sandboxes that are started before they are needed, on this machine or on a cluster."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Coroutine, Generator, Sequence
from functools import partial
from types import EllipsisType
from typing import Any

from kidglove.errors import SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.asynchronous import AsyncSandbox, async_sandbox_for
from kidglove.sandbox.local_pool import BasePool, Deadline, LocalPool
from kidglove.sandbox.pool_template import Recipe
from kidglove.sandbox.sandbox import Sandbox, sandbox_for
from kidglove.sandbox.threads import on_thread
from kidglove.sandbox.validation import Command, Path
from kidglove.storage.layers.snapshots import Snapshot


class Pool:
    """Warm sandboxes, each handed out once. Safe to share between threads.

    They start from a copy of `workspace` or from `snapshot`, with whatever the `setup` commands made of it. Those run
    once, here. `size` are kept ready, as far as `max_size` allows: it counts claimed ones too, and defaults to `size`.

    With `cluster`, the address of a Ray cluster, they run on its nodes.
    """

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
        recipe = Recipe(workspace, policy, snapshot, setup)
        self._pool: BasePool
        if cluster is None:
            self._pool = LocalPool(recipe, size, max_size)
        else:
            from kidglove.service.fleet.cluster_pool import ClusterPool  # which needs Ray

            self._pool = ClusterPool(recipe, size, max_size, cluster)
        weakref.finalize(self, self._pool.abandon)

    @property
    def ready(self) -> int:
        """How many are warm and unclaimed."""
        return self._pool.ready

    def claim(self, timeout: float | str | None = None) -> Sandbox:
        """A sandbox that nobody has used. Closing it frees its place.

        If none is ready, callers are served in order of arrival, or get TimeoutError after `timeout`.
        """
        return sandbox_for(self._pool.claim(Deadline(timeout)))

    def update(
        self,
        workspace: Path | EllipsisType | None = ...,
        policy: Policy | EllipsisType | None = ...,
        *,
        snapshot: Snapshot | str | EllipsisType | None = ...,
        setup: str | Sequence[Command] | EllipsisType = ...,
    ) -> None:
        """Build the template again, with these arguments replaced. Once this returns, no old sandbox is handed out.

        If it raises, the pool goes on as before. Claimed sandboxes are not touched.
        """
        given = {"workspace": workspace, "policy": policy, "snapshot": snapshot, "setup": setup}
        self._pool.update({name: value for name, value in given.items() if value is not ...})

    def close(self) -> None:
        """Close the unclaimed sandboxes; waiting callers get SandboxError. Claimed ones run until they are closed."""
        self._pool.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
        return async_sandbox_for(sandbox_for(await self._pool._pool.claim_on_loop(Deadline(timeout))))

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
