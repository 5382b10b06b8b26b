"""The service's runner on a cluster. The store stays with the service, so no node holds what is paused."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kidglove import Denial, Policy
from kidglove.errors import KidgloveError, NodeLostError, PolicyError
from kidglove.sandbox import hosting
from kidglove.sandbox.hosting import on_thread
from kidglove.sandbox.sizing import MOST_SANDBOXES, Sizing
from kidglove.service.config import Template
from kidglove.service.fleet import cluster, images, parcels
from kidglove.service.fleet.link import Link
from kidglove.service.fleet.needs import Needs, nodes_to_prefer
from kidglove.service.fleet.places import Place, Places
from kidglove.service.fleet.runner_host import RunnerHost
from kidglove.service.local.shelf import Shelf
from kidglove.service.local.store import open_store
from kidglove.service.problems import Problem
from kidglove.service.runner import Gone, Launch, Runner, Scan, TemplateFacts
from kidglove.service.telemetry import log
from kidglove.storage.images.model import HOST
from kidglove.storage.layers import snapshots

_TIME_FOR_THE_FIRST_NODE = 900
_TIME_FOR_A_PLACE = 30  # less than the SDK's patience
_TIME_TO_ANSWER = 10


class _GoneWithNode(Gone, NodeLostError):
    pass


def _forwarded(method: str) -> Any:
    async def forward(self: ClusterRunner, sandbox: str, *arguments: object, **options: object) -> Any:
        return await self._call(sandbox, "forward", method, sandbox, *arguments, **options)

    return forward


class ClusterRunner(Runner):
    def __init__(
        self,
        address: str,
        templates: Sequence[Template],
        store: str,
        instance: str,
        transit: str,
        private_paths: Sequence[str] = (),
    ) -> None:
        cluster.connect(address)
        shutil.rmtree(transit, ignore_errors=True)
        Path(transit).mkdir(0o700, parents=True, exist_ok=True)
        self._templates, self._private_paths = templates, private_paths
        self._shelf = Shelf(open_store(store, instance, transit), instance)
        self._places: Places | None = None
        self._placed: dict[str, Place] = {}

    async def open(self) -> dict[str, TemplateFacts]:
        pinned = await on_thread(lambda: list(map(_pinned, self._templates)))
        templates, wanted = [each for each, _ in pinned], tuple(image for _, image in pinned if image)
        needs = Needs(tuple(each.policy for each in templates), wanted)
        facts: dict[str, TemplateFacts] = {}

        def prepare(link: Link) -> None:
            try:
                link.supply(needs)
                for name, each in link.call("open", templates, self._private_paths).items():
                    _check_alike(name, facts.setdefault(name, each), each)
            except KidgloveError as error:
                log("node_left_out", level="warning", node=link.node, reason=str(error))
                raise
            log("node_ready", node=link.node)

        preferred = await on_thread(lambda: nodes_to_prefer(wanted))
        self._places = Places(RunnerHost, Sizing(1, MOST_SANDBOXES), prepare, preferred)
        try:
            (await self._place(_TIME_FOR_THE_FIRST_NODE)).free()
        except Problem:
            raise KidgloveError("the cluster has had no free processor for 15 minutes: add a node") from None
        return dict(facts)

    async def close(self) -> None:
        if self._places:
            await self._ask_all("close", None)
            self._places.close()
        while self._placed:
            self._placed.popitem()[1].free()

    async def survey(self) -> Scan:
        placed = dict(self._placed)
        surveys: list[Scan] = await self._ask_all("survey", _TIME_TO_ANSWER)
        dead = {name for name, place in placed.items() if place.link.is_lost}.union(*(each.dead for each in surveys))
        return Scan(frozenset(self._placed), frozenset(n for n in dead if self._placed.get(n) is placed.get(n)))

    async def pool_levels(self) -> dict[str, int]:
        levels = await self._ask_all("pool_levels", _TIME_TO_ANSWER)
        return {template.name: sum(each[template.name] for each in levels) for template in self._templates}

    async def create(self, sandbox: str, launch: Launch) -> None:
        snapshot = await self._shelf.get(launch.snapshot) if launch.snapshot else None
        while sandbox not in self._placed:
            place = await self._place(_TIME_FOR_A_PLACE)
            link = place.link
            try:
                parcel = await on_thread(partial(link.parcel_of, snapshot)) if snapshot else None
                await link.acall("create", sandbox, launch, parcel)
                self._placed[sandbox] = place
            except BaseException as error:
                place.free(partial(link.send, "forward", "kill", sandbox))
                if not (isinstance(error, NodeLostError) and link.is_lost):
                    raise

    async def kill(self, sandbox: str) -> list[Denial]:
        denials: list[Denial] = []
        if place := self._placed.pop(sandbox, None):
            try:
                with suppress(NodeLostError):
                    denials = await place.link.acall("forward", "kill", sandbox)
            finally:
                place.free()
        return denials

    async def snapshot(self, sandbox: str, *, durable: bool, memory: bool) -> str:
        parcel = await self._call(sandbox, "snapshot", sandbox, memory)
        snapshot = await on_thread(lambda: parcels.snapshot_in(parcel))
        # The shelf names this empty one, to keep the image for as long as a stored snapshot needs it.
        pin = await on_thread(lambda: snapshots.take({}, None, workspace=None, image=hosting.image_of(snapshot)))
        return await self._shelf.put(snapshot, pin, durable=durable)

    async def forget(self, key: str) -> None:
        await self._shelf.forget(key)

    async def sweep(self, wanted: Collection[str]) -> int:
        return await self._shelf.sweep(wanted)

    async def release(self, sandbox: str, handle: int) -> None:
        with suppress(KidgloveError):
            await self._call(sandbox, "forward", "release", sandbox, handle)

    home = _forwarded("home")
    narrow = _forwarded("narrow")
    usage = _forwarded("usage")
    start = _forwarded("start")
    output = _forwarded("output")
    signal = _forwarded("signal")
    resize = _forwarded("resize")
    act = _forwarded("act")
    open_file = _forwarded("open_file")
    watch = _forwarded("watch")
    changes = _forwarded("changes")
    dial = _forwarded("dial")
    read = _forwarded("read")
    write = _forwarded("write")
    finish = _forwarded("finish")

    async def _call(self, sandbox: str, method: str, /, *arguments: object, **options: object) -> Any:
        if (place := self._placed.get(sandbox)) is None:
            raise Gone(sandbox)
        try:
            return await place.link.acall(method, *arguments, **options)
        except NodeLostError as error:
            raise (_GoneWithNode if self._placed.get(sandbox) is place else Gone)(str(error)) from None

    async def _place(self, timeout: float) -> Place:
        assert self._places
        asked = self._places.ask()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(asked), timeout)
        except BaseException as error:
            self._places.withdraw(asked)
            if isinstance(error, TimeoutError):
                raise Problem(503, "the cluster has no room for another sandbox just now", retry_after=5) from None
            raise

    async def _ask_all(self, method: str, timeout: float | None) -> list[Any]:
        """The answers of the nodes that give one."""
        links = self._places.ready if self._places else ()
        asked = (asyncio.wait_for(link.acall("forward", method), timeout) for link in links)
        return [
            each for each in await asyncio.gather(*asked, return_exceptions=True) if not isinstance(each, Exception)
        ]


def _pinned(template: Template) -> tuple[Template, images.Wanted | None]:
    """A sandbox can resume on another node only over the very same image."""
    policy = template.policy
    try:
        name = policy.image or (HOST if hosting.abilities(policy).has_images else None)
        image = images.wanted(name) if name else None
    except KidgloveError as error:
        raise PolicyError(f"the template {template.name}: {error}") from None
    return replace(template, policy=policy.merge(Policy(image=image.id))) if image else template, image


def _check_alike(name: str, first: TemplateFacts, other: TemplateFacts) -> None:
    """Clients are told what the first node gave. A node's size may differ."""
    if replace(other, memory=first.memory, cpus=first.cpus) != first:
        raise PolicyError(f"it runs the template {name} in another way than the first node did: set them up alike")
