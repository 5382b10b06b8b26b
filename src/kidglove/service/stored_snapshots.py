"""Snapshots by key: exported to a folder or an S3-compatible bucket, and the latest of them ready to start from."""

import asyncio
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from weakref import WeakValueDictionary

from kidglove.errors import KidgloveError
from kidglove.sandbox.threads import on_thread
from kidglove.storage.layers.snapshots import Snapshot

# With none of these, the S3 client would go and ask a cloud's metadata address.
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
_LONGEST_REASON = 500
_KEPT_READY = 32
_AT_ONCE = 4


class StoreError(KidgloveError):
    """Its message is for the operator."""


class Store(ABC):
    """Every call blocks."""

    @abstractmethod
    def save(self, key: str, snapshot: Snapshot) -> None:
        """It is whole and lasting on return."""

    @abstractmethod
    def load(self, key: str) -> Snapshot: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """It need not exist."""

    @abstractmethod
    def names(self) -> list[str]:
        """Keys, and whatever an interrupted `save` left."""


def open_store(place: str, instance: str, transit: str) -> Store:
    """Each server keeps to a part named after its database, so none sweeps away another's snapshots."""
    whole = f"{place.rstrip('/')}/{instance}"
    return _Bucket(whole, transit) if place.startswith("s3://") else _Folder(whole)


@contextmanager
def _failing_as(what: str, *kinds: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (OSError, KidgloveError, *kinds)
    try:
        yield
    except failures as error:
        reason = str(error).partition("\n")[0][:_LONGEST_REASON]
        raise StoreError(f"cannot {what}: {reason}") from None


class _Folder(Store):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with _failing_as(f"use the store {folder}"):
            os.makedirs(folder, 0o700, exist_ok=True)
            _flush(os.path.dirname(folder))

    def save(self, key: str, snapshot: Snapshot) -> None:
        with _failing_as("store a snapshot"):
            snapshot.export(f"{self._folder}/{key}")
            _flush(self._folder)

    def load(self, key: str) -> Snapshot:
        with _failing_as(f"load the snapshot {key}"):
            return Snapshot.load(f"{self._folder}/{key}")

    def delete(self, key: str) -> None:
        with _failing_as(f"delete the snapshot {key}"), suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{key}")

    def names(self) -> list[str]:
        with _failing_as(f"list the store {self._folder}"):
            return os.listdir(self._folder)


def _flush(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Bucket(Store):
    """A snapshot passes through a file in `transit`."""

    def __init__(self, url: str, transit: str) -> None:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        if not any(map(os.environ.get, _KEY_VARIABLES)):
            raise StoreError("an s3:// store needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment")
        self._url, self._transit, self._errors = url, transit, (BaseError, ValueError)
        endpoint = os.environ.get("AWS_ENDPOINT_URL", "")
        with _failing_as(f"use the store {url}", *self._errors):
            self._bucket = S3Store.from_url(
                url,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(minutes=30)},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
            )

    def save(self, key: str, snapshot: Snapshot) -> None:
        with self._passing("store a snapshot") as file:
            snapshot.export(file)
            self._bucket.put(key, file, max_concurrency=4)

    def load(self, key: str) -> Snapshot:
        with self._passing(f"load the snapshot {key}") as file:
            with file.open("wb") as copy:
                copy.writelines(self._bucket.get(key).stream(1 << 20))
            return Snapshot.load(file)

    def delete(self, key: str) -> None:
        with _failing_as(f"delete the snapshot {key}", *self._errors), suppress(FileNotFoundError):
            self._bucket.delete(key)

    def names(self) -> list[str]:
        with _failing_as(f"list the store {self._url}", *self._errors):
            return [each["path"] for page in self._bucket.list() for each in page]

    @contextmanager
    def _passing(self, what: str) -> Iterator[Path]:
        with _failing_as(what, *self._errors), tempfile.TemporaryDirectory(dir=self._transit) as folder:
            yield Path(folder, "snapshot")


class SnapshotCache:
    """The snapshots that were used last. Callers who want the same one wait for one load."""

    def __init__(self) -> None:
        self._kept: dict[str, Snapshot] = {}  # oldest first
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: str, load: Callable[[], Awaitable[Snapshot]]) -> Snapshot:
        async with self._loading.setdefault(key, asyncio.Lock()):
            self.keep(key, snapshot := self._kept.get(key) or await load())
            return snapshot

    def keep(self, key: str, snapshot: Snapshot) -> None:
        self.drop(key)
        self._kept[key] = snapshot
        if len(self._kept) > _KEPT_READY:
            self.drop(next(iter(self._kept)))

    def drop(self, key: str) -> None:
        self._kept.pop(key, None)


class StoredSnapshots:
    """A stored snapshot is useless without its image, and an image that nothing here names is cleared away in time.

    So each key begins with its image's id, and a named local snapshot, the pin, keeps that image while a key does.
    """

    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._pin_prefix = f"service-{instance}-"
        self._pinning = threading.Lock()
        self._pinned: set[str] = set()
        self._fleeting: dict[str, Snapshot] = {}
        self._ready = SnapshotCache()
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def put(self, snapshot: Snapshot, template: Snapshot, *, durable: bool) -> str:
        image = (snapshot._image or "none")[-16:]
        key = f"{image}-{os.urandom(16).hex()}"
        if not durable:
            self._fleeting[key] = snapshot
            return key
        async with self._room:
            # One on an image other than its template's came from the store, and so has its pin.
            if template._image == snapshot._image:
                await on_thread(lambda: self._pin(image, template))
            await on_thread(lambda: self._store.save(key, snapshot))
        self._ready.keep(key, snapshot)
        return key

    async def get(self, key: str) -> Snapshot:
        if key in self._fleeting:
            return self._fleeting[key]

        async def load() -> Snapshot:
            async with self._room:
                return await on_thread(lambda: self._store.load(key))

        return await self._ready.get(key, load)

    async def forget(self, key: str) -> None:
        self._ready.drop(key)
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
