"""Sandboxes that are started before they are needed, for synchronous code."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from types import EllipsisType
from typing import TYPE_CHECKING

from kidglove.policy.units import parse_duration
from kidglove.sandbox.pool_state import PoolState, Ticket
from kidglove.sandbox.template import Recipe

if TYPE_CHECKING:
    from kidglove.policy.model import Policy
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.sandbox.validation import Command, Path
    from kidglove.storage.layers.snapshots import Snapshot


class Pool:
    """Warm sandboxes, each handed out once. Safe to share between threads.

    They start from a copy of `workspace` or from `snapshot`, with whatever the `setup` commands made of it. Those run
    once, here. `size` are kept ready, as far as `max_size` allows: it counts claimed ones too, and defaults to `size`.

    With `cluster`, the address of a Ray cluster, they run on its nodes.
    """

    def __new__(cls, *_: object, cluster: object = None, **__: object) -> Pool:
        # By name, because the fleet is built on this class.
        kind = cls if cluster is None else import_module("kidglove.service.fleet.pool").ClusterPool
        return object.__new__(kind)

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
        self._state = PoolState(Recipe(workspace, policy, snapshot, setup), size, max_size)
        weakref.finalize(self, self._state.abandon)

    @property
    def ready(self) -> int:
        """How many are warm and unclaimed."""
        return len(self._state.ready)

    def claim(self, timeout: float | str | None = None) -> Sandbox:
        """A sandbox that nobody has used. Closing it frees its place.

        If none is ready, callers are served in order of arrival, or get TimeoutError after `timeout`.
        """
        state, deadline = self._state, Deadline(timeout)
        calls: SimpleQueue[None] = SimpleQueue()
        ticket = Ticket(lambda: calls.put(None))
        try:
            state.join(ticket)
            with suppress(Empty):
                while True:
                    calls.get(timeout=deadline.left)
                    if box := state.collect(ticket):
                        return box
            raise deadline.missed(state)
        except BaseException:
            state.withdraw(ticket)
            raise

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
        self._state.update({name: value for name, value in given.items() if value is not ...})

    def close(self) -> None:
        """Close the unclaimed sandboxes; waiting callers get SandboxError. Claimed ones run until they are closed."""
        self._state.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Deadline:
    def __init__(self, timeout: float | str | None) -> None:
        try:
            self._seconds = None if timeout is None else min(parse_duration(timeout), threading.TIMEOUT_MAX / 2)
        except ValueError as error:
            raise ValueError(f"timeout: {error}") from None
        self._began = time.monotonic()

    @property
    def left(self) -> float | None:
        return None if self._seconds is None else max(0, self._began + self._seconds - time.monotonic())

    def missed(self, state: PoolState) -> TimeoutError:
        return TimeoutError(
            f"no sandbox was ready within {self._seconds:g} s, in a pool of at most {state.sizing.most}:"
            " close those that you have claimed, wait longer, or raise max_size"
        )
