"""Snapshots by key: in the store, and the latest of them ready to start from."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Collection
from weakref import WeakValueDictionary

from kidglove import Snapshot
from kidglove.sandbox import hosting
from kidglove.sandbox.hosting import on_thread
from kidglove.service.local.store import Store

_KEPT_READY = 32
_AT_ONCE = 4


class Shelf:
    """A stored snapshot is useless without its image, and an image that nothing here names is cleared away in time.

    So each key begins with its image's id, and a named local snapshot, the pin, keeps that image while a key does.
    """

    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._pin_prefix = f"service-{instance}-"
        self._pinning = threading.Lock()
        self._pinned: set[str] = set()
        self._fleeting: dict[str, Snapshot] = {}
        self._ready: dict[str, Snapshot] = {}  # oldest first
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def put(self, snapshot: Snapshot, template: Snapshot, *, durable: bool) -> str:
        image = (hosting.image_of(snapshot) or "none")[-16:]
        key = f"{image}-{os.urandom(16).hex()}"
        if not durable:
            self._fleeting[key] = snapshot
            return key
        async with self._room:
            # One on an image other than its template's came from the store, and so has its pin.
            if hosting.image_of(template) == hosting.image_of(snapshot):
                await on_thread(lambda: self._pin(image, template))
            await on_thread(lambda: self._store.save(key, snapshot))
        self._keep_ready(key, snapshot)
        return key

    async def get(self, key: str) -> Snapshot:
        if key in self._fleeting:
            return self._fleeting[key]
        async with self._loading.setdefault(key, asyncio.Lock()):
            snapshot = self._ready.get(key)
            if snapshot is None:
                async with self._room:
                    snapshot = await on_thread(lambda: self._store.load(key))
            self._keep_ready(key, snapshot)
            return snapshot

    async def forget(self, key: str) -> None:
        self._ready.pop(key, None)
        if self._fleeting.pop(key, None) is None:
            await on_thread(lambda: self._store.delete(key))

    async def sweep(self, wanted: Collection[str]) -> int:
        return await on_thread(lambda: self._sweep(set(wanted)))

    def _sweep(self, wanted: set[str]) -> int:
        strays = set(self._store.names()) - wanted
        for name in strays:
            self._store.delete(name)
        images = {key.partition("-")[0] for key in wanted}
        self._pinned.clear()
        for pin in Snapshot.list():
            if pin.name and pin.name.startswith(self._pin_prefix):
                image = pin.name.removeprefix(self._pin_prefix)
                if image in images:
                    self._pinned.add(image)
                else:
                    pin.remove()
        return len(strays)

    def _pin(self, image: str, template: Snapshot) -> None:
        with self._pinning:
            if image not in self._pinned:
                template.save(self._pin_prefix + image)
                self._pinned.add(image)

    def _keep_ready(self, key: str, snapshot: Snapshot) -> None:
        self._ready.pop(key, None)
        self._ready[key] = snapshot
        if len(self._ready) > _KEPT_READY:
            del self._ready[next(iter(self._ready))]
