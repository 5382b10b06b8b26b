"""What `Sandbox(server=...)` makes. `service/web/own_api.py` is the other end, and neither trusts the other."""

from __future__ import annotations

import os
import posixpath
import threading
import weakref
from contextlib import suppress
from typing import NoReturn

from kidglove.core.posix import IS_LINUX
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import command_environment
from kidglove.policy.hosts import Rule, authority
from kidglove.policy.layering import UNTRUSTED, WORKSPACE_WRITE
from kidglove.policy.model import Policy
from kidglove.sandbox import validation
from kidglove.sandbox.local.handle import checked_policy
from kidglove.sandbox.results import Denial
from kidglove.sandbox.rpc.client import RemoteHandle
from kidglove.sandbox.rpc.messages import Answer, Ended, Message, Transport
from kidglove.sandbox.rpc.over_http import HttpTransport
from kidglove.storage.layers.snapshots import Snapshot
from kidglove.text import printable

SERVERS_LIMITS = ("memory", "cpus", "pids", "disk")  # `timeout` and `output` go with each command
FOLDER = "workspace"  # in the home, for a workspace that is sent
_RENEWALS = 4  # of a lease, in the time that it lasts
_LONGEST_PAUSE = 60


class ServedHandle(RemoteHandle):
    """The host's files always stay untouched, so review mode would change nothing."""

    def __init__(
        self, transport: HttpTransport, policy: Policy | None, snapshot: Snapshot | str | None, attached: str = ""
    ) -> None:
        """It makes a sandbox and keeps it alive, unless it is `attached` to one, by id."""
        if attached:
            made = transport.call("attach", sandbox=attached)
        else:
            chosen = {"template": transport.template, "snapshot": _id_of(snapshot)}
            made = transport.call("create", constraints=policy and constraints_of(policy), **chosen)
        super().__init__(transport, made.get("sandbox", str))
        self._server, self._policy = transport, policy
        self._origin = snapshot  # what `reset` goes back to
        self._has_snapshots = made.flag("has_snapshots")
        if policy:
            self.variables, self.timeout = command_environment.chosen(policy.env), policy.limits.timeout
        self.take_description(made)
        self._lease = None if attached else Lease(transport, "sandbox", made)

    @classmethod
    def open(
        cls, server: str, workspace: validation.Path | None, policy: Policy | None, snapshot: Snapshot | str | None
    ) -> ServedHandle:
        if not isinstance(server, str):
            raise TypeError(f"server must be a URL, not {type(server).__name__}")
        if workspace is not None and snapshot is not None:
            raise ValueError("on a server a snapshot brings its own workspace: give one or the other")
        if policy is not None:
            constraints_of(checked_policy(policy))  # before anything is copied
        transport = HttpTransport(server)
        files = None if workspace is None else _masked_copy(workspace, policy or Policy())
        handle = cls(transport, policy, snapshot)
        if files:
            try:
                handle._receive(files)
            except BaseException:
                handle.abandon()
                raise
        return handle

    @property
    def policy(self) -> Policy | None:
        return self._policy

    @staticmethod
    def refuse(what: str) -> NoReturn:
        raise PolicyError(f"{what} needs a sandbox on this machine: leave out server=, or do without it")

    def take_description(self, description: Answer) -> None:
        super().take_description(description)
        if self._policy:
            timeout = min(filter(None, (self.timeout, self._traits.timeout)), default=None)
            output_limit = self._policy.limits.output or self._traits.output_limit
            self._traits = self._traits._replace(timeout=timeout, output_limit=output_limit)

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        return ServedSnapshot(self.transport, self.call("snapshot", name=name, memory=bool(memory)), name)

    def reset(self, snapshot: Snapshot | str | None = None) -> None:
        if snapshot is None and self._lease is None:
            raise PolicyError("only whoever made a sandbox knows what it started with: name a snapshot to reset to")
        chosen = _id_of(self._origin if snapshot is None else snapshot)
        if self.takeover_reason:
            raise SandboxError(self.takeover_reason)
        self.resets += 1
        self.take_description(self.call("reset", snapshot=chosen))

    def fork(self) -> ServedHandle:
        return ServedHandle(self._server, self._policy, self.snapshot())

    def close(self) -> list[Denial]:
        self.mark_closed()
        with suppress(SandboxError):  # If the server cannot be told, the lease runs out.
            if self._lease and (last := self._lease.end()):
                return last.denials()
        return []

    def _receive(self, files: Snapshot) -> None:
        from kidglove.sandbox.files import send_folder

        self.act("make_folder", FOLDER)
        try:
            send_folder(self, files._layers("workspace")[0], FOLDER)
        except OSError as error:
            raise SandboxError(f"the workspace could not be sent: {printable(str(error))}") from None
        self._workspace = posixpath.join(self._workspace, FOLDER)
        self._origin = self.snapshot() if self._has_snapshots else None


class Lease:
    """What a client has on a server lasts while it is renewed, so that a client that dies leaves nothing behind.

    It is on a "sandbox" or a "snapshot", given the answer that made it.
    """

    def __init__(self, transport: Transport, kind: str, made: Answer) -> None:
        self._transport, self._kind = transport, kind
        self._subject = {kind: made.get(kind, str)}
        self._pid = os.getpid()
        self._ended = threading.Event()
        pause = min(max(made.get("lease", int), 1) / _RENEWALS, _LONGEST_PAUSE)
        threading.Thread(target=self._renew, args=(pause,), name="kidglove-lease", daemon=True).start()

    def end(self) -> Answer | None:
        """None if it had ended already."""
        if self._ended.is_set() or os.getpid() != self._pid:
            return None
        self._ended.set()
        try:
            return self._transport.call(f"end_{self._kind}", **self._subject)
        except Ended:
            return None

    def abandon(self) -> None:
        with suppress(SandboxError):  # It will run out.
            self.end()

    def _renew(self, pause: float) -> None:
        while not self._ended.wait(pause):
            try:
                self._transport.call(f"renew_{self._kind}", **self._subject)
            except Ended:
                return
            except SandboxError:
                continue  # The server may be restarting.


class ServedSnapshot(Snapshot):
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
        _needs_local_snapshot("export")

    def save(self, name: str) -> None:
        raise PolicyError("a snapshot on a server gets its name when it is taken: use snapshot(name)")

    def __reduce__(self) -> tuple[object, ...]:
        _needs_local_snapshot("pickling")

    @property
    def size(self) -> int:
        _needs_local_snapshot("size")

    @property
    def _workspace(self) -> str | None:  # type: ignore[override]
        """The first thing that a local sandbox asks of a snapshot."""
        _needs_local_snapshot("a local sandbox")

    _image = _workspace


def constraints_of(policy: Policy) -> Message:
    """What a policy asks of a server. Each part is enforced there or here, or is refused."""
    files, network = policy.filesystem, policy.network
    impossible = {
        f'sandbox = "{policy.sandbox}"': policy.sandbox != WORKSPACE_WRITE,
        f'approval = "{UNTRUSTED}"': policy.approval == UNTRUSTED,
        **{name: getattr(policy, name) for name in ("image", "devices", "credentials", "mcp")},
        **{name: getattr(policy, name) for name in ("profile", "publish", "ssh_agent", "gpu")},
        **{f"filesystem.{name}": getattr(files, name) for name in ("read", "write", "protect")},
        'filesystem.git = "read-only"': files.git == "read-only",
        **{f"network.{name}": getattr(network, name) for name in ("setup", "private", "resolve")},
        "a network rule with methods, paths or upload": any(
            rule.limits_requests() or rule.upload is not None for rule in network.allow + network.deny
        ),
        "limits.fuel": policy.limits.fuel,
    }
    if stated := [name for name, value in impossible.items() if value]:
        raise PolicyError(
            f"on a server only a template can set {' and '.join(stated)}: remove that from the policy, and choose a"
            " template with ?template=NAME in the server's URL"
        )
    return {
        "backend": policy._layer.backend,
        "isolation": policy.isolation,
        "limits": {name: value for name in SERVERS_LIMITS if (value := getattr(policy.limits, name))},
        "allow_hosts": _entries(network.allow),
        "deny_hosts": _entries(network.deny),
        "deny_commands": [*policy.commands.deny, *policy.commands.ask],  # Nobody can be asked, so the answer is no.
    }


def _entries(rules: tuple[Rule, ...]) -> list[str]:
    return [entry for rule in rules for entry in [authority(rule.host, port) for port in rule.ports] or [rule.host]]


def _masked_copy(workspace: validation.Path, policy: Policy) -> Snapshot:
    """The copy that a pool would make, with its secrets masked."""
    if not IS_LINUX:
        raise PolicyError("only Linux can send a workspace to a server: use write_file, or clone it inside")
    from kidglove.host import shares
    from kidglove.sandbox import workspace_copy

    return workspace_copy.take(shares.real_workspace(workspace), policy)


def _id_of(snapshot: Snapshot | str | None) -> str | None:
    if isinstance(snapshot, ServedSnapshot):
        return snapshot.id
    if isinstance(snapshot, Snapshot):
        raise PolicyError("that snapshot is on this machine: a server starts only from those that were taken on it")
    if not isinstance(snapshot, str | None):
        raise TypeError(f"expected a Snapshot or the name of one, not {type(snapshot).__name__}")
    return snapshot


def _needs_local_snapshot(what: str) -> NoReturn:
    raise PolicyError(f"{what} needs a local snapshot, and this one is on a server: use it with Sandbox(server=...)")
