"""What `Pool(cluster=...)` makes."""

from __future__ import annotations

import asyncio
import math
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, NamedTuple

from kidglove import Policy, Pool, Sandbox, SandboxError, Snapshot
from kidglove.errors import NodeLostError
from kidglove.sandbox import template
from kidglove.sandbox.hosting import on_thread
from kidglove.sandbox.pool import Deadline
from kidglove.sandbox.sizing import Sizing
from kidglove.sandbox.template import Recipe, Template
from kidglove.service.fleet import cluster as clusters
from kidglove.service.fleet import images
from kidglove.service.fleet.link import Link
from kidglove.service.fleet.needs import Needs, nodes_to_prefer
from kidglove.service.fleet.places import Place, Places
from kidglove.service.fleet.pool_host import PoolHost
from kidglove.service.fleet.sandbox import ClusterSandbox
from kidglove.service.fleet.shield import shielded

if TYPE_CHECKING:
    from kidglove.sandbox.validation import Command, Path

_TIME_FOR_A_NODE = 900  # The autoscaler may have to start a machine.
_TIME_TO_SERVE = 0.05  # so that a timeout of 0 gets a place that is free


class _Edition(NamedTuple):
    """What every node's pool starts from."""

    id: str
    recipe: Recipe
    policy: Policy
    snapshot: Snapshot | None
    needs: Needs


class ClusterPool(Pool):
    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        snapshot: Snapshot | str | None = None,
        setup: str | Sequence[Command] = (),
        size: int = 4,
        max_size: int | None = None,
        cluster: str,
    ) -> None:
        self._sizing = Sizing(size, max_size)
        clusters.connect(cluster)
        self._current = current = [_built(Recipe(workspace, policy, snapshot, setup))]  # shared, without `self`
        self._updating = threading.Lock()
        self._owner = os.getpid()
        self._places = Places(
            PoolHost,
            self._sizing,
            lambda link: _install(link, current[0]),
            nodes_to_prefer(current[0].needs.images),
            partial(_resize, size, self._sizing.most, weakref.WeakKeyDictionary()),
        )
        self._closer = weakref.finalize(self, self._places.close)
        try:
            self._places.take(_TIME_FOR_A_NODE).free()  # so that what no node can run is refused now
        except BaseException as error:
            self._closer()
            if isinstance(error, TimeoutError):
                raise SandboxError("the cluster has had no free processor for 15 minutes: add a node") from None
            raise

    @property
    def ready(self) -> int:
        count = 0
        for link in self._places.ready:
            with suppress(NodeLostError):
                count += link.call("ready")
        return count

    def claim(self, timeout: float | str | None = None) -> Sandbox:
        self._require_own()
        deadline = Deadline(timeout)
        while True:
            try:
                place = self._places.take(_patience(deadline))
            except TimeoutError:
                raise self._missed(deadline) from None
            if box := self._fill(place):
                return box

    async def _claim_on_loop(self, timeout: float | str | None) -> Sandbox:
        """For `AsyncPool`."""
        self._require_own()
        deadline = Deadline(timeout)
        while True:
            asked = self._places.ask()
            try:
                place = await asyncio.wait_for(asyncio.wrap_future(asked), _patience(deadline))
            except BaseException as error:
                self._places.withdraw(asked)
                if isinstance(error, TimeoutError):
                    raise self._missed(deadline) from None
                raise
            if box := await on_thread(partial(self._fill, place), lambda late: late and late.close()):
                return box

    def update(
        self,
        workspace: Path | EllipsisType | None = ...,
        policy: Policy | EllipsisType | None = ...,
        *,
        snapshot: Snapshot | str | EllipsisType | None = ...,
        setup: str | Sequence[Command] | EllipsisType = ...,
    ) -> None:
        self._require_own()
        if not self._closer.alive:
            raise SandboxError("the pool is closed")
        given = {"workspace": workspace, "policy": policy, "snapshot": snapshot, "setup": setup}
        with self._updating:
            edition = _built(self._current[0].recipe._replace(**{k: v for k, v in given.items() if v is not ...}))
            # If one fails, the next claim on each of the others puts the old edition back.
            for link in self._places.ready:
                with suppress(NodeLostError):
                    _install(link, edition)
            self._current[0] = edition

    def close(self) -> None:
        if os.getpid() == self._owner and self._closer.detach():
            for link in self._places.ready:
                with suppress(SandboxError):  # Its actor is ended anyway.
                    link.call("stop")
            self._places.close()

    def _fill(self, place: Place) -> Sandbox | None:
        """None if the node has been lost."""
        box, link = ClusterSandbox(place), place.link
        try:
            while not (facts := link.call("claim", box._id, self._current[0].id)):
                with self._updating:
                    if link.contents is not self._current[0]:
                        _install(link, self._current[0])
        except BaseException as error:
            box._closer()
            if isinstance(error, NodeLostError) and link.is_lost:
                return None
            raise
        return box.settle(facts)

    def _missed(self, deadline: Deadline) -> TimeoutError:
        return TimeoutError(
            f"no sandbox was ready within {deadline._seconds:g} s, in a pool of at most {self._sizing.most}:"
            " close those that you have claimed, wait longer, raise max_size, or add nodes"
        )

    def _require_own(self) -> None:
        if os.getpid() != self._owner:
            raise SandboxError("a pool belongs to the process that made it: make another after forking")


def _built(recipe: Recipe) -> _Edition:
    """The workspace is copied, and the setup runs, on the driver's machine."""
    policy = Policy() if recipe.policy is None else recipe.policy
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, as from Policy.load(path), not {type(policy).__name__}")
    if recipe.workspace is not None or recipe.setup:
        with closing(Template(recipe._replace(policy=shielded(policy)))) as made:
            recipe, policy, snapshot = made.recipe._replace(policy=policy), made._policy, made._snapshot
    else:
        snapshot = None if recipe.snapshot is None else template._self_contained(recipe.snapshot)
    wanted = [images.wanted(name) for name in (policy.image, snapshot and snapshot._image) if name]
    if policy.image:
        policy = Policy._of(policy._layer._replace(image=wanted[0].id))
    return _Edition(os.urandom(8).hex(), recipe, policy, snapshot, Needs((policy,), tuple(wanted)))


def _install(link: Link, edition: _Edition) -> None:
    link.supply(edition.needs)
    link.contents = None
    link.call("open", edition.id, edition.policy, edition.snapshot and link.parcel_of(edition.snapshot))
    link.contents = edition


def _resize(
    size: int, most: int, told: weakref.WeakKeyDictionary[Link, tuple[int, int]], shares: dict[Link, int]
) -> None:
    """Each node keeps its share of `size` warm."""
    total = sum(shares.values())
    for link, places in shares.items():
        sizes = min(places, math.ceil(size * places / total)), min(places, most)
        if told.get(link) != sizes:
            told[link] = sizes
            link.send("resize", *sizes)


def _patience(deadline: Deadline) -> float | None:
    left = deadline.left
    return None if left is None else max(left, _TIME_TO_SERVE)
