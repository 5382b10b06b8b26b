"""What the actor on each node does, whomever it serves."""

from __future__ import annotations

import asyncio
import resource
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from kidglove.errors import KidgloveError
from kidglove.sandbox.threads import on_thread
from kidglove.service.fleet import image_transfer, object_store
from kidglove.service.fleet.requirements import Requirements
from kidglove.storage.layers.snapshots import Snapshot

MOST_CALLS = 100_000  # at once. Many wait for output, and none may hold up another.
_KEPT_READY = 32

Outcome = tuple[Any, Exception | None]


class NodeActor:
    def __init__(self) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._snapshots: dict[str, Snapshot] = {}  # by digest, oldest first
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def call(self, request: tuple[str, tuple[Any, ...]]) -> Outcome:
        """The errors that a caller expects go back as they are. Ray would wrap them, and log their text."""
        method, arguments = request  # in one, since Ray serialises each argument by itself
        try:
            return await getattr(self, method)(*arguments), None
        except (KidgloveError, OSError, ValueError, TypeError) as error:
            return None, error

    async def outlive(self) -> None:
        """It never returns, so it fails when Ray finds that the node or this actor has died."""
        await asyncio.Event().wait()

    async def lacking(self, requirements: Requirements) -> list[str]:
        return await on_thread(requirements.lacking)

    async def receive_image(self, image: image_transfer.Wanted, packed_image: image_transfer.PackedImage) -> None:
        await on_thread(lambda: image_transfer.receive(image, packed_image))

    async def unpack(self, file_ref: object_store.FileRef) -> Snapshot:
        async with self._loading.setdefault(file_ref.digest, asyncio.Lock()):
            snapshot = self._snapshots.get(file_ref.digest) or await on_thread(
                lambda: object_store.snapshot_in(file_ref)
            )
            self._keep(file_ref, snapshot)
            return snapshot

    async def pack(self, snapshot: Snapshot) -> object_store.FileRef:
        file_ref = await on_thread(lambda: object_store.pack(snapshot.export))
        self._keep(file_ref, snapshot)
        return file_ref

    def _keep(self, file_ref: object_store.FileRef, snapshot: Snapshot) -> None:
        self._snapshots.pop(file_ref.digest, None)
        self._snapshots[file_ref.digest] = snapshot
        if len(self._snapshots) > _KEPT_READY:
            del self._snapshots[next(iter(self._snapshots))]
