"""Copying snapshots and images between nodes, as files in Ray's object store that are named by their hash."""

import hashlib
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray

from kidglove.errors import KidgloveError, NodeLostError
from kidglove.service.fleet.cluster import reason_of
from kidglove.storage.images import host_image, image_store, layout
from kidglove.storage.images.layout import ownership
from kidglove.storage.images.staging import StagingArea
from kidglove.storage.layers import archive
from kidglove.storage.layers.manifest import Manifest
from kidglove.storage.layers.snapshot_store import Draft
from kidglove.storage.layers.snapshots import Snapshot

_PIECE = 16 << 20  # so that a file may be larger than the object store


class FileRef(NamedTuple):
    """Passing one on moves none of its bytes. They last while some process has it, and its maker lives."""

    digest: str
    pieces: tuple[Any, ...]  # object references


def put_file(write: Callable[[str], object]) -> FileRef:
    """`write` makes the file at the path that it is given."""
    digest, pieces = hashlib.sha256(), []
    with _scratch_file() as path:
        write(path)
        with open(path, "rb") as file:
            while piece := file.read(_PIECE):
                digest.update(piece)
                pieces.append(ray.put(piece))
    return FileRef(digest.hexdigest(), tuple(pieces))


@contextmanager
def unpacked(file_ref: FileRef) -> Iterator[str]:
    """The path of a copy."""
    digest = hashlib.sha256()
    with _scratch_file() as path:
        with open(path, "xb") as file:
            for reference in file_ref.pieces:
                try:
                    piece = ray.get(reference)
                except ray.exceptions.ObjectLostError as error:
                    raise NodeLostError(f"a node was lost while it sent a file: {reason_of(error)}") from None
                digest.update(piece)
                file.write(piece)
        if digest.hexdigest() != file_ref.digest:
            raise KidgloveError("a file changed on its way through the cluster: try again")
        yield path


def snapshot_in(file_ref: FileRef, name: str | None = None) -> Snapshot:
    with unpacked(file_ref) as path:
        return Snapshot.load(path, name)


@contextmanager
def _scratch_file() -> Iterator[str]:
    """Among the image store's drafts, which `gc` clears if this process is killed."""
    with StagingArea() as staging:
        yield f"{staging.draft()}/file"


# Images, which keep their id.


class Wanted(NamedTuple):
    """An image, and what a node must have in common with the driver to run it."""

    stored: layout.Stored
    traits: dict[str, str]

    @property
    def id(self) -> str:
        return self.stored.id


class PackedImage(NamedTuple):
    file_ref: FileRef
    opened: bytes | None  # the file `host_image.OPENED`


def wanted(reference: str) -> Wanted:
    """The driver pulls it if need be, so nodes need neither the registry nor its login."""
    stored = image_store.obtain(reference, progress=False)
    return Wanted(stored, _traits(stored))


def why_unfit(image: Wanted) -> str | None:
    differing = [name for name, value in _traits(image.stored).items() if image.traits[name] != value]
    if not differing:
        return None
    fix = "name an image that is not built on `host`" if image.stored.host else "set them up alike"
    return f"it differs from the driver's machine in {differing[0]}, so it cannot run the same image: {fix}"


def is_here(image_id: str) -> bool:
    """If so, it stays for as long as this process lives."""
    return layout.acquire(image_id) is not None


def pack(image: Wanted) -> PackedImage:
    stored = image.stored
    trees: dict[str, tuple[str, ...]] = {f"tree-{n}": (stored.layer(each),) for n, each in enumerate(stored.targets)}
    file_ref = put_file(lambda path: archive.export(path, Manifest(0, None, False, None, {}), trees))
    opened = Path(stored.folder, host_image.OPENED)
    return PackedImage(file_ref, opened.read_bytes() if opened.exists() else None)


def receive(image: Wanted, packed_image: PackedImage) -> None:
    with StagingArea() as staging, staging.alone(image.id):
        if is_here(image.id):
            return
        draft = staging.draft()
        with unpacked(packed_image.file_ref) as path:
            archive.load(path, cast(Draft, _Trees(draft)))
        if packed_image.opened is not None:
            Path(draft, host_image.OPENED).write_bytes(packed_image.opened)
        staging.publish(draft, image.stored._replace(layers=(), step=""), size=image.stored.size)
        if not image.stored.host:  # Without a name `gc` would remove it, as it may a small copy of `host`.
            layout.set_name(image_store.new_name(f"fleet:{image.id[:32]}"), image.id)


class _Trees:
    """It has an archive's parts unpacked where an image keeps its trees."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def new_layer(self) -> tuple[str, str]:
        name = str(len(os.listdir(self._folder)))
        os.mkdir(f"{self._folder}/{name}", 0o700)
        return name, f"{self._folder}/{name}"


def _traits(stored: layout.Stored) -> dict[str, str]:
    traits = {"its kind of processor": platform.machine(), "how many user ids it has": ownership()}
    if stored.host:  # It lies over the node's own /usr, and hides there only what the driver had to hide.
        traits |= {"its packages": _packages(), "where its home and state are": repr(host_image._hidden())}
    return traits


def _packages() -> str:
    digest = hashlib.sha256()
    for path in map(Path, host_image.PACKAGE_DATABASES):
        with suppress(OSError):
            digest.update(
                repr((path.resolve(), sorted(os.listdir(path)))).encode() if path.is_dir() else path.read_bytes()
            )
    return digest.hexdigest()
