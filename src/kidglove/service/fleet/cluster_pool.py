"""What `Pool(cluster=...)` makes, and the handles that it gives out."""

from __future__ import annotations

import math
import os
import threading
import weakref
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from kidglove.errors import NodeLostError, PolicyError, SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.local.handle import checked_policy
from kidglove.sandbox.local.origin import found
from kidglove.sandbox.local_pool import BasePool, Deadline
from kidglove.sandbox.pool_template import Recipe, Template, self_contained
from kidglove.sandbox.results import Denial
from kidglove.sandbox.rpc.client import RemoteHandle
from kidglove.sandbox.rpc.messages import Answer, Ended, Message, Reply, Transport
from kidglove.sandbox.threads import on_thread
from kidglove.service.fleet import cluster, distribution
from kidglove.service.fleet.actors import PoolActor
from kidglove.service.fleet.deny_rules import kept_from_ray
from kidglove.service.fleet.link import Link
from kidglove.service.fleet.requirements import Requirements, nodes_to_prefer
from kidglove.service.fleet.reservations import Reservations, Slot
from kidglove.storage.layers.snapshots import Snapshot

_FIXES = "raise max_size, or add nodes"
_TIME_FOR_A_NODE = 900  # The autoscaler may have to start a machine.
_TIME_TO_SERVE = 0.05  # so that a timeout of 0 gets a slot that is free


class _Edition(NamedTuple):
    """What every node's pool starts from."""

    id: str
    recipe: Recipe
    policy: Policy
    snapshot: Snapshot | None
    requirements: Requirements


class ClusterPool(BasePool):
    def __init__(self, recipe: Recipe, size: int, max_size: int | None, address: str) -> None:
        super().__init__(size, max_size)
        cluster.connect(address)
        self._edition = _built(recipe)
        self._updating = threading.Lock()
        self._slots = Reservations(
            PoolActor,
            self._sizing,
            lambda link: _install(link, self._edition),
            nodes_to_prefer(self._edition.requirements.images),
            partial(_resize, size, self._sizing.most, weakref.WeakKeyDictionary()),
        )
        try:
            self._slots.take(_TIME_FOR_A_NODE).free()  # so that what no node can run is refused now
        except BaseException as error:
            self.abandon()
            if isinstance(error, TimeoutError):
                raise SandboxError("the cluster has had no free processor for 15 minutes: add a node") from None
            raise

    @property
    def ready(self) -> int:
        count = 0
        for link in self._slots.ready:
            with suppress(NodeLostError):
                count += link.call("ready")
        return count

    def claim(self, deadline: Deadline) -> ClusterHandle:
        while True:
            self._require_open()
            try:
                slot = self._slots.take(_timeout(deadline))
            except TimeoutError:
                raise deadline.missed(self._sizing.most, _FIXES) from None
            if handle := self._fill(slot):
                return handle

    async def claim_on_loop(self, deadline: Deadline) -> ClusterHandle:
        while True:
            self._require_open()
            try:
                slot = await self._slots.take_on_loop(_timeout(deadline))
            except TimeoutError:
                raise deadline.missed(self._sizing.most, _FIXES) from None
            if handle := await on_thread(partial(self._fill, slot), lambda late: late and late.close()):
                return handle

    def update(self, changes: dict[str, object]) -> None:
        self._require_open()
        with self._updating:
            edition = _built(self._edition.recipe._replace(**changes))
            # If one fails, the next claim on each of the others puts the old edition back.
            for link in self._slots.ready:
                with suppress(NodeLostError):
                    _install(link, edition)
            self._edition = edition

    def abandon(self) -> None:
        self._is_closed = True
        self._slots.close()

    def close(self) -> None:
        if os.getpid() == self._pid and not self._is_closed:
            self._is_closed = True
            for link in self._slots.ready:
                with suppress(SandboxError):  # Its actor is ended anyway.
                    link.call("stop")
            self._slots.close()

    def _fill(self, slot: Slot) -> ClusterHandle | None:
        """None if the node has been lost."""
        handle, link = ClusterHandle(slot), slot.link
        try:
            while not (description := link.call("claim", handle.id, self._edition.id)):
                with self._updating:
                    if link.contents is not self._edition:
                        _install(link, self._edition)
        except BaseException as error:
            handle.abandon()
            if isinstance(error, NodeLostError) and link.is_lost:
                return None
            raise
        handle.take_description(Answer(description))
        return handle


class _RayTransport(Transport):
    def __init__(self, link: Link) -> None:
        self._link = link

    def exchange(self, operation: str, fields: Message, data: bytes) -> Reply:
        reply: Reply = self._link.call("exchange", operation, fields, data)
        return reply


class ClusterHandle(RemoteHandle):
    """It needs no lease, since its actor ends with this process. Its snapshots are brought here, as ordinary ones."""

    def __init__(self, slot: Slot) -> None:
        """From now on it owns the slot. It can be used once it has a description."""
        super().__init__(_RayTransport(slot.link), os.urandom(16).hex())
        self.link = slot.link
        self._slot = slot
        self._unfreed = threading.Lock()  # taken, for good, by whoever frees the slot

    @staticmethod
    def refuse(what: str) -> NoReturn:
        raise PolicyError(f"{what} needs a sandbox on this machine: leave out cluster=, or do without it")

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        return distribution.snapshot_in(self._live().call("snapshot", self.id, bool(memory)), name)

    def reset(self, snapshot: Snapshot | str | None = None) -> None:
        file_ref = None if snapshot is None else self._live().reference_to(found(snapshot))
        self.take_description(Answer(self._live().call("reset", self.id, file_ref)))
        self.resets += 1

    def fork(self) -> ClusterHandle:
        link, twin = self._live(), ClusterHandle(self._slot.beside())
        try:
            twin.take_description(Answer(link.call("fork", self.id, twin.id)))
        except BaseException:
            twin.abandon()
            raise
        return twin

    def close(self) -> list[Denial]:
        self.mark_closed()
        if self._unfreed.acquire(blocking=False):
            try:
                with suppress(NodeLostError):
                    return Answer(self.link.call("close", self.id)).denials()
            finally:
                self._slot.free()
        return []

    def abandon(self) -> None:
        self.mark_closed()
        if self._unfreed.acquire(blocking=False):
            self._slot.free(partial(self.link.send, "close", self.id))

    def _live(self) -> Link:
        if self.is_closed:
            raise Ended("the sandbox is closed")
        return self.link


def _built(recipe: Recipe) -> _Edition:
    """The workspace is copied, and the setup runs, on the driver's machine."""
    policy = checked_policy(recipe.policy)
    if recipe.workspace is not None or recipe.setup:
        with closing(Template(recipe._replace(policy=kept_from_ray(policy)))) as made:
            recipe, policy, snapshot = made.recipe._replace(policy=policy), made.policy, made.snapshot
    else:
        snapshot = None if recipe.snapshot is None else self_contained(recipe.snapshot)
    wanted = [distribution.wanted(name) for name in (policy.image, snapshot and snapshot._image) if name]
    if policy.image:
        policy = Policy._of(policy._layer._replace(image=wanted[0].id))
    return _Edition(os.urandom(8).hex(), recipe, policy, snapshot, Requirements((policy,), tuple(wanted)))


def _install(link: Link, edition: _Edition) -> None:
    link.supply(edition.requirements)
    link.contents = None
    link.call("open", edition.id, edition.policy, edition.snapshot and link.reference_to(edition.snapshot))
    link.contents = edition


def _resize(
    size: int, most: int, told: weakref.WeakKeyDictionary[Link, tuple[int, int]], shares: dict[Link, int]
) -> None:
    """Each node keeps its share of `size` warm."""
    total = sum(shares.values())
    for link, slots in shares.items():
        sizes = min(slots, math.ceil(size * slots / total)), min(slots, most)
        if told.get(link) != sizes:
            told[link] = sizes
            link.send("resize", *sizes)


def _timeout(deadline: Deadline) -> float | None:
    left = deadline.left
    return None if left is None else max(left, _TIME_TO_SERVE)
