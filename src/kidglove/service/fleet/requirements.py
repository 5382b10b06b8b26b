"""What work needs of a node, and which nodes have it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import ray

from kidglove.backends.registry import backend_for
from kidglove.errors import KidgloveError, SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.garbage import collect_garbage
from kidglove.service.fleet import cluster, distribution
from kidglove.storage.layers.snapshots import Snapshot
from kidglove.version import __version__

_TIME_TO_LOOK = 10


class Unfit(SandboxError):
    """This node cannot do the work, though another might."""


class Requirements(NamedTuple):
    policies: tuple[Policy, ...]
    images: tuple[distribution.Wanted, ...]
    version: str = __version__

    def lacking(self) -> list[str]:
        """On a node: the ids of the images that it must be sent. Raises Unfit."""
        if self.version != __version__:
            raise Unfit(f"it has kidglove {__version__}: install {self.version}, as the driver has")
        _clear_up()
        for reason in (*map(_why_unusable, self.policies), *map(distribution.why_unfit, self.images)):
            if reason:
                raise Unfit(reason)
        return [image.id for image in self.images if not distribution.is_here(image.id)]


class Uploads:
    """What the driver has put in the object store. Each thing is packed once, when a node first lacks it."""

    def __init__(self) -> None:
        self._images: dict[str, distribution.PackedImage] = {}
        self._snapshots: WeakKeyDictionary[Snapshot, distribution.FileRef] = WeakKeyDictionary()
        self._image_lock, self._snapshot_lock = threading.Lock(), threading.Lock()

    def image(self, image: distribution.Wanted) -> distribution.PackedImage:
        with self._image_lock:
            if image.id not in self._images:
                self._images[image.id] = distribution.pack(image)
            return self._images[image.id]

    def snapshot(self, snapshot: Snapshot) -> distribution.FileRef:
        with self._snapshot_lock:
            if snapshot not in self._snapshots:
                self._snapshots[snapshot] = distribution.put_file(snapshot.export)
            return self._snapshots[snapshot]


def nodes_to_prefer(wanted: Sequence[distribution.Wanted]) -> list[str]:
    """Those that have these images. None if that sets no node apart."""
    ids = [image.id for image in wanted if not image.stored.host]
    nodes = cluster.processors() if ids else {}
    asked = {_has_images.options(label_selector={cluster.NODE_ID: node}).remote(ids): node for node in nodes}
    answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=_TIME_TO_LOOK) if asked else ([], [])
    for question in silent:
        ray.cancel(question)
    found = [asked[answer] for answer in answered if _is_yes(answer)]
    return found if len(found) < len(nodes) else []


def refusal(unfit: dict[str, str]) -> SandboxError | None:
    """An error, if the cluster has nodes and every one of them has given a reason."""
    nodes = cluster.processors()
    if not nodes or not nodes.keys() <= unfit.keys():
        return None
    reasons = dict.fromkeys(unfit[node] for node in nodes)
    return SandboxError(f"no node of the cluster can run this: {'; '.join(list(reasons)[:3])}")


@ray.remote(num_cpus=0, max_retries=0)
def _has_images(ids: list[str]) -> bool:
    return all(map(distribution.is_here, ids))


def _is_yes(answer: ray.ObjectRef[bool]) -> bool:
    try:
        return ray.get(answer)
    except ray.exceptions.RayError:
        return False


@functools.cache
def _clear_up() -> None:
    """Whatever was left when this node, or an earlier driver, died."""
    collect_garbage()


@functools.lru_cache(maxsize=64)
def _why_unusable(policy: Policy) -> str | None:
    try:
        return backend_for(policy).why_unusable()
    except KidgloveError as error:
        return str(error)
