"""Files in Ray's object store, named by the hash of their content."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray

from kidglove.errors import KidgloveError, NodeLostError
from kidglove.service.fleet.cluster import reason_of
from kidglove.storage.images.staging import StagingArea
from kidglove.storage.layers.snapshots import Snapshot

_PIECE = 16 << 20  # so that a file may be larger than the object store


class FileRef(NamedTuple):
    """Passing one on moves none of its bytes. They last while some process has it, and its maker lives."""

    digest: str
    pieces: tuple[Any, ...]  # object references


def pack(write: Callable[[str], object]) -> FileRef:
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
