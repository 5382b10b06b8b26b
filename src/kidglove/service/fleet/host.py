"""What the actor on each node does, whomever it serves."""

from __future__ import annotations

import asyncio
import resource
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from kidglove.errors import KidgloveError
from kidglove.sandbox.hosting import on_thread
from kidglove.service.fleet import images, parcels
from kidglove.service.fleet.needs import Needs
from kidglove.storage.layers.snapshots import Snapshot

MOST_CALLS = 100_000  # at once. Many wait for output, and none may hold up another.
_KEPT_READY = 32

Reply = tuple[Any, Exception | None]


class Host:
    def __init__(self) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._snapshots: dict[str, Snapshot] = {}  # by digest, oldest first
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def call(self, request: tuple[str, tuple[Any, ...], dict[str, Any]]) -> Reply:
        """The errors that a caller expects go back as they are. Ray would wrap them, and log their text."""
        method, arguments, options = request  # in one, since Ray serialises each argument by itself
        try:
            return await getattr(self, method)(*arguments, **options), None
        except (KidgloveError, OSError, ValueError, TypeError) as error:
            return None, error

    async def outlive(self) -> None:
        """It never returns, so it fails when Ray finds that the node or this actor has died."""
        await asyncio.Event().wait()

    async def lacking(self, needs: Needs) -> list[str]:
        return await on_thread(needs.lacking)

    async def receive_image(self, image: images.Wanted, shipment: images.Shipment) -> None:
        await on_thread(lambda: images.receive(image, shipment))

    async def unpack(self, parcel: parcels.Parcel) -> Snapshot:
        async with self._loading.setdefault(parcel.digest, asyncio.Lock()):
            snapshot = self._snapshots.get(parcel.digest) or await on_thread(lambda: parcels.snapshot_in(parcel))
            self._keep(parcel, snapshot)
            return snapshot

    async def pack(self, snapshot: Snapshot) -> parcels.Parcel:
        parcel = await on_thread(lambda: parcels.pack(snapshot.export))
        self._keep(parcel, snapshot)
        return parcel

    def _keep(self, parcel: parcels.Parcel, snapshot: Snapshot) -> None:
        self._snapshots.pop(parcel.digest, None)
        self._snapshots[parcel.digest] = snapshot
        if len(self._snapshots) > _KEPT_READY:
            del self._snapshots[next(iter(self._snapshots))]
