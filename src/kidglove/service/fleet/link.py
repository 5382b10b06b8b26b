"""The driver's connection to one node's actor."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from kidglove.errors import NodeLostError, SandboxError
from kidglove.service.fleet import cluster, distribution
from kidglove.service.fleet.actors import MOST_CALLS, Outcome
from kidglove.service.fleet.requirements import Requirements, Uploads
from kidglove.storage.layers.snapshots import Snapshot

_LOSSES = (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError, ray.exceptions.ObjectLostError)


class Link:
    """`kind` is a NodeActor. `on_loss` is called, on any thread, when the node or its actor is found to be dead."""

    def __init__(self, kind: type, node: str, uploads: Uploads, on_loss: Callable[[Link], None]) -> None:
        self.node = node
        self.is_lost = False
        self.contents: object = None  # for its user: what the actor has been set up with
        self._uploads, self._on_loss = uploads, on_loss
        self._images: set[str] = set()
        # It takes no processor itself: the slots on its node do.
        options = {"num_cpus": 0, "max_concurrency": MOST_CALLS, "label_selector": {cluster.NODE_ID: node}}
        self._actor = _actor_class(kind).options(**options, enable_task_events=False).remote()
        self.send("outlive").future().add_done_callback(lambda _: self._lose())

    def send(self, method: str, /, *arguments: object) -> Any:
        """None once this process has left the cluster, when Ray would start one of its own."""
        return self._actor.call.remote((method, arguments)) if ray.is_initialized() else None

    def call(self, method: str, /, *arguments: object) -> Any:
        with self._calling(method, arguments) as reference:
            return _opened(ray.get(reference))

    async def acall(self, method: str, /, *arguments: object) -> Any:
        with self._calling(method, arguments) as reference:
            return _opened(await reference)

    def supply(self, requirements: Requirements) -> None:
        """Raises Unfit."""
        lacking = self.call("lacking", requirements)
        for image in requirements.images:
            if image.id in lacking:
                self.call("receive_image", image, self._uploads.image(image))
            self._images.add(image.id)

    def reference_to(self, snapshot: Snapshot) -> distribution.FileRef:
        """The node then has the image beneath it."""
        if snapshot._image and snapshot._image not in self._images:
            self.supply(Requirements((), (distribution.wanted(snapshot._image),)))
        return self._uploads.snapshot(snapshot)

    def end(self) -> None:
        """Every sandbox ends with its actor."""
        self.is_lost = True
        if ray.is_initialized():
            ray.kill(self._actor)

    @contextmanager
    def _calling(self, method: str, arguments: tuple[object, ...]) -> Iterator[Any]:
        if self.is_lost or (reference := self.send(method, *arguments)) is None:
            raise self._loss()
        try:
            yield reference
        except _LOSSES as error:
            self._lose()
            is_missing = "ModuleNotFoundError" in str(error)
            raise self._loss(": install kidglove there" if is_missing else "") from None
        except ray.exceptions.RayError as error:
            raise SandboxError(f"the node {self.node[:12]} failed: {cluster.reason_of(error)}") from None
        except (KeyboardInterrupt, asyncio.CancelledError):
            with suppress(ray.exceptions.RayError):
                ray.cancel(reference)
            raise

    def _lose(self) -> None:
        self.is_lost = True
        self._on_loss(self)

    def _loss(self, fix: str = "") -> NodeLostError:
        return NodeLostError(f"the node {self.node[:12]} was lost, with its sandboxes{fix or ': start another'}")


def _opened(reply: Outcome) -> Any:
    value, error = reply
    if error:
        raise error
    return value


@functools.cache
def _actor_class(kind: type) -> Any:
    return ray.remote(kind)
