"""What `Sandbox(server=...)` makes."""

from __future__ import annotations

import copy
import errno
import os
import posixpath
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from kidglove.errors import PolicyError, SandboxError
from kidglove.host import environment
from kidglove.policy.model import Policy
from kidglove.sandbox import validation
from kidglove.sandbox.local.transfer import MOST_READ
from kidglove.sandbox.remote import upload
from kidglove.sandbox.remote.http import HttpTransport
from kidglove.sandbox.remote.job import RemoteInvocation, account
from kidglove.sandbox.remote.lease import Lease
from kidglove.sandbox.remote.snapshot import RemoteSnapshot
from kidglove.sandbox.remote.terms import terms_of
from kidglove.sandbox.remote.transport import PIECE, Answer, Ended, Message, Transport
from kidglove.sandbox.sandbox import Sandbox
from kidglove.storage.layers.snapshots import Snapshot

if TYPE_CHECKING:
    from kidglove.approval.questions import Access, Approver
    from kidglove.sandbox.local.handle import LocalHandle
    from kidglove.sandbox.local.invocation import Invocation
    from kidglove.sandbox.results import Denial
    from kidglove.sandbox.validation import Command, Path


class RemoteSandbox(Sandbox):
    """`review` changes nothing, since the host's files always stay untouched."""

    _workspace: str
    _origin: Snapshot | str | None  # what `reset` goes back to
    _output_limit: int
    _resets: int

    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        review: bool = False,
        snapshot: Snapshot | str | None = None,
        keep_home: bool = False,
        approver: Approver | None = None,
        server: str | Transport,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be a Policy, as from Policy.load(path), not {type(policy).__name__}")
        if not isinstance(server, str | Transport):
            raise TypeError(f"server must be a URL, not {type(server).__name__}")
        if keep_home or approver:
            _refuse("keep_home" if keep_home else "an approver")
        if workspace is not None and snapshot is not None:
            raise ValueError("on a server a snapshot brings its own workspace: give one or the other")
        self._order: Message = {"terms": policy and terms_of(policy)}
        if isinstance(server, str):
            server = HttpTransport(server)
            self._order["template"] = server.template
        self._transport = server
        policy = policy or Policy()
        self._variables = environment.chosen(policy.env)
        self._timeout, self._own_output_limit = policy.limits.timeout, policy.limits.output
        files = None if workspace is None else upload.masked_copy(workspace, policy)
        made = self._create(snapshot)
        if files:
            try:
                upload.send(files, self)
                self._workspace = posixpath.join(self._workspace, upload.FOLDER)
                self._origin = self.snapshot() if made.get("has_snapshots", bool) else None
            except BaseException:
                self._lease.abandon()
                raise

    def _create(self, snapshot: Snapshot | str | None) -> Answer:
        made = self._transport.call("create", **self._order, snapshot=_id_of(snapshot))
        self._lease = Lease(self._transport, "sandbox", made)
        self._closer = weakref.finalize(self, self._lease.abandon)
        self._id, self._workspace = made.get("sandbox", str), made.get("workspace", str)
        self._output_limit = self._own_output_limit or made.get("output", int)
        self._origin = snapshot
        self._resets = 0
        self._is_closed = False
        return made

    @property
    def _handle(self) -> LocalHandle:  # type: ignore[override]
        _refuse("this tool")

    @property
    def workspace(self) -> str:
        return self._workspace

    def _invocation(self, command: Command, cwd: Path | None, access: Access | None) -> Invocation:
        return RemoteInvocation(self, command, cwd, access)

    def read_file(self, path: Path, *, user: str | int | None = None) -> bytes:
        answer = self._open("read", b"", path, user=account(user))
        content = bytearray(answer.data)
        while (handle := answer.optional("handle", int)) is not None:
            if len(content) > MOST_READ:
                self._call("abandon", handle=handle)
                raise OSError(errno.EFBIG, "over 1 GiB: stream it with start(['cat', path])", os.fspath(path))
            answer = self._call("read", handle=handle)
            content += answer.data
        return bytes(content)

    def write_file(self, path: Path, content: bytes | str, *, user: str | int | None = None) -> None:
        data = validation.data(content)
        answer = self._open("write", data[:PIECE], path, user=account(user), more=len(data) > PIECE)
        for start in range(PIECE, len(data), PIECE):
            end = start + PIECE
            self._call("write", data[start:end], handle=answer.get("handle", int), more=len(data) > end)

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        return RemoteSnapshot(self._transport, self._call("snapshot", name=name, memory=bool(memory)), name)

    def reset(self, snapshot: Snapshot | str | None = None) -> None:
        chosen = _id_of(self._origin if snapshot is None else snapshot)
        self._resets += 1
        self._workspace = self._call("reset", snapshot=chosen).get("workspace", str)

    def _sibling(self, snapshot: Snapshot) -> Sandbox:
        twin = copy.copy(self)
        twin._create(snapshot)
        return twin

    def publish(self, port: int, host_port: int | None = None) -> int:
        _refuse("publish")

    def diff(self) -> bytes:
        _refuse("diff")

    def apply(self, paths: Sequence[Path] = ()) -> list[str]:
        _refuse("apply")

    def close(self) -> list[Denial]:
        self._is_closed = True
        self._closer.detach()
        with suppress(SandboxError):  # If the server cannot be told, the lease runs out.
            if last := self._lease.end():
                return last.denials()
        return []

    def _absolute(self, path: Path, what: str) -> str:
        return posixpath.join(self._workspace, os.fsdecode(validation.encoded(path, what)))

    def _open(self, operation: str, data: bytes, path: Path, **fields: object) -> Answer:
        try:
            return self._call(operation, data, path=self._absolute(path, "the path"), **fields)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def _call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        if self._is_closed:
            raise Ended("the sandbox is closed")
        return self._transport.call(operation, data, sandbox=self._id, **fields)


def _id_of(snapshot: Snapshot | str | None) -> str | None:
    if isinstance(snapshot, RemoteSnapshot):
        return snapshot.id
    if isinstance(snapshot, Snapshot):
        raise PolicyError("that snapshot is on this machine: a server starts only from those that were taken on it")
    if not isinstance(snapshot, str | None):
        raise TypeError(f"expected a Snapshot or the name of one, not {type(snapshot).__name__}")
    return snapshot


def _refuse(what: str) -> NoReturn:
    raise PolicyError(f"{what} needs a sandbox on this machine: leave out server=, or do without it")
