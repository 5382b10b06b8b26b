"""A snapshot that lies on a server."""

from __future__ import annotations

import os
import weakref
from typing import NoReturn

from kidglove.errors import PolicyError
from kidglove.sandbox.remote.lease import Lease
from kidglove.sandbox.remote.transport import Answer, Transport
from kidglove.storage.layers.snapshots import Snapshot


class RemoteSnapshot(Snapshot):
    """With a name it stays until it is removed. Without, it lasts as long as this object."""

    def __init__(self, transport: Transport, made: Answer, name: str | None) -> None:
        self._transport, self._name = transport, name
        self._id, self._created = made.get("snapshot", str), made.get("created", float)
        if name is None:
            weakref.finalize(self, Lease(transport, "snapshot", made).abandon)

    @property
    def id(self) -> str:
        return self._id

    @property
    def created(self) -> float:
        return self._created

    def remove(self) -> None:
        if self._name is not None:
            self._transport.call("end_snapshot", snapshot=self._id)
            self._name = None

    def export(self, path: str | os.PathLike[str]) -> None:
        _refuse("export")

    def save(self, name: str) -> None:
        raise PolicyError("a snapshot on a server gets its name when it is taken: use snapshot(name)")

    def __reduce__(self) -> tuple[object, ...]:
        _refuse("pickling")

    @property
    def size(self) -> int:
        _refuse("size")

    @property
    def _workspace(self) -> str | None:  # type: ignore[override]
        """The first thing that a local sandbox asks of a snapshot."""
        _refuse("a local sandbox")

    _image = _workspace


def _refuse(what: str) -> NoReturn:
    raise PolicyError(f"{what} needs a local snapshot, and this one is on a server: use it with Sandbox(server=...)")
