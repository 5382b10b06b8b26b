"""What a pool on a cluster hands out: a remote sandbox whose calls go to its node's actor."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from kidglove.errors import NodeLostError, PolicyError
from kidglove.sandbox import validation
from kidglove.sandbox.local.origin import found
from kidglove.sandbox.remote.sandbox import RemoteSandbox
from kidglove.sandbox.remote.transport import Ended, Message, Transport
from kidglove.sandbox.results import Result
from kidglove.service.fleet import parcels

if TYPE_CHECKING:
    from kidglove import Access, Denial, Sandbox, Snapshot
    from kidglove.sandbox.local.handle import LocalHandle
    from kidglove.sandbox.validation import Command, Path
    from kidglove.service.fleet.link import Link
    from kidglove.service.fleet.places import Place
    from kidglove.service.fleet.pool_host import Facts


class _ActorTransport(Transport):
    def __init__(self, link: Link) -> None:
        self._link = link

    def exchange(self, operation: str, fields: Message, data: bytes) -> tuple[Message, bytes]:
        try:
            answer: tuple[Message, bytes] = self._link.call("exchange", operation, fields, data)
        except NodeLostError:
            if operation in ("kill", "abandon"):  # As with any sandbox that has ended, there is nothing to do.
                raise Ended("the sandbox has ended") from None
            raise
        return answer


class ClusterSandbox(RemoteSandbox):
    """It needs no lease, since its actor ends with this process. Its snapshots are brought here, as ordinary ones."""

    def __init__(self, place: Place) -> None:
        """From now on it owns the place. It can be used once `settle` has been called."""
        self._place, self._link = place, place.link
        self._id = os.urandom(16).hex()
        self._transport = _ActorTransport(place.link)
        self._variables, self._timeout = {}, None  # The node applies the policy's.
        self._resets = 0
        self._is_closed = False
        self._closer = weakref.finalize(self, partial(place.free, partial(place.link.send, "close", self._id)))

    def settle(self, facts: Facts) -> ClusterSandbox:
        self._workspace, self._output_limit = facts
        return self

    def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        setup: bool = False,
        user: str | int | None = None,
        access: Access | None = None,
    ) -> Result:
        """In one call, where following a command takes at least two."""
        if access is not None:
            _refuse("access")
        words = list(map(os.fsdecode, validation.argv(command)))
        fields = self._live().call(
            "run",
            self._id,
            command if isinstance(command, str) else words,
            stdin=None if stdin is None else validation.data(stdin),
            env={os.fsdecode(name): os.fsdecode(value) for name, value in validation.environment(env or {}).items()},
            cwd=None if cwd is None else self._absolute(cwd, "cwd"),
            timeout=timeout,
            setup=setup,
            user=user,
        )
        return Result(*fields)

    def read_file(self, path: Path, *, user: str | int | None = None) -> bytes:
        content: bytes = self._live().call("read_file", self._id, _plain(path), user)
        return content

    def write_file(self, path: Path, content: bytes | str, *, user: str | int | None = None) -> None:
        self._live().call("write_file", self._id, _plain(path), validation.data(content), user)

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        return parcels.snapshot_in(self._live().call("snapshot", self._id, bool(memory)), name)

    def reset(self, snapshot: Snapshot | str | None = None) -> None:
        link = self._live()
        link.call("reset", self._id, None if snapshot is None else link.parcel_of(found(snapshot)))

    def fork(self) -> Sandbox:
        link, twin = self._live(), ClusterSandbox(self._place.beside())
        try:
            return twin.settle(link.call("fork", self._id, twin._id))
        except BaseException:
            twin._closer()
            raise

    def close(self) -> list[Denial]:
        self._is_closed = True
        denials: list[Denial] = []
        if self._closer.detach():
            try:
                with suppress(NodeLostError):
                    denials = self._link.call("close", self._id)
            finally:
                self._place.free()
        return denials

    @property
    def _handle(self) -> LocalHandle:  # type: ignore[override]
        _refuse("this tool")

    def publish(self, port: int, host_port: int | None = None) -> int:
        _refuse("publish")

    def diff(self) -> bytes:
        _refuse("diff")

    def apply(self, paths: Sequence[Path] = ()) -> list[str]:
        _refuse("apply")

    def _live(self) -> Link:
        if self._is_closed:
            raise Ended("the sandbox is closed")
        return self._link


def _plain(path: Path) -> str:
    return os.fsdecode(validation.encoded(path, "the path"))


def _refuse(what: str) -> NoReturn:
    raise PolicyError(f"{what} needs a sandbox on this machine: leave out cluster=, or do without it")
