"""Init in a container that Docker or Podman starts.

An engine cannot see the monitor's view, so the files are bound from the host. The monitor and the shim still hold the
closed network in which the proxy listens, and the shim speaks to init over the pipes of the engine's client.
"""

from __future__ import annotations

import os
import subprocess
import threading

from kidglove.backends import features, native
from kidglove.backends.base import Instance
from kidglove.backends.container.binds import Binds
from kidglove.backends.container.engines import Docker, Podman
from kidglove.backends.nested import Nested
from kidglove.core.linux import landlock
from kidglove.core.linux.syscall import memfd_create
from kidglove.core.monitor import PROGRAM, PlanError
from kidglove.core.plan import HOST, HOST_NAME, INIT, SKELETON, VIEW, Budget, Mount, Runtime
from kidglove.core.wire import record as op
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.model import Policy
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.backends.base import Layout, Spec
    from kidglove.backends.container.engines import Abilities, Engine
    from kidglove.core.plan import Plan, ProtectiveMount
    from kidglove.core.posix import socket
    from kidglove.host.sessions import Session
    from kidglove.host.shares import Share

# For init to check its mounts, wire its network, become the client and start the supervisor. No command gets any.
_STARTING_CAPABILITIES = (
    "DAC_READ_SEARCH",
    "NET_ADMIN",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_PTRACE",
)
_HARDENED = (
    *("run", "--interactive", "--rm", "--pull=never", "--sig-proxy=false", "--init=false"),
    "--log-driver=none",  # All that crosses would be written to the engine's log.
    *("--network=none", "--ipc=private", "--cgroupns=private", f"--hostname={HOST_NAME}"),
    "--sysctl=net.ipv4.ip_unprivileged_port_start=0",
    *("--read-only", "--user=0:0", "--workdir=/", "--security-opt=no-new-privileges"),
    "--security-opt=label=disable",  # SELinux would need the user's files to be labelled anew.
    *("--cap-drop=ALL", *(f"--cap-add={name}" for name in _STARTING_CAPABILITIES)),
)
_LONGEST_COMPLAINT = 600
_TIMEOUT = 20.0


class InEngine(native.Native):
    has_layers = False
    dials_judge = True
    enforces = features.LIMITS | {"files", "masks", "offline", "egress"}

    def __init__(self, flavour: str) -> None:
        self.name = f"container:{flavour}"
        self._engine: Engine = Docker() if flavour == Docker.name else Podman()

    def why_unusable(self) -> str | None:
        return self._engine.why_unusable()

    def lay_out(
        self, workspace: str | None, shares: Sequence[Share], kept_home: str | None, session: Session
    ) -> Layout:
        return super().lay_out(workspace, shares, kept_home, session)._replace(backing=session.scratch("binds"))

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        if reason := self.why_unusable():
            raise SandboxError(f"the {self.name} back end cannot run here: {reason}")
        if spec.beside:
            raise PolicyError(f"the {self.name} back end cannot grant a path while it runs: name it in the policy")
        abilities = self._engine.abilities()
        for name in ("memory", "pids", "cpus"):
            if getattr(spec.policy.limits, name) and name not in abilities.limits:
                raise PolicyError(
                    f"the {self.name} back end cannot enforce limits.{name} here, where {self._engine.name} has no"
                    " cgroup for it: remove that, or use the `container` back end"
                )
        container = _Container(self._engine, spec)
        try:
            container.start(abilities, socket_channel)
        except BaseException:
            container.close()
            raise
        return container


class _WithShim(native.Native):
    """A monitor whose view holds no file."""

    def __init__(self, name: str, plan: Plan) -> None:
        self.name = name
        self._plan = plan._replace(mounts=(Mount(SKELETON, "/empty"),), protective_mounts=())

    def plan(self, spec: Spec, *, shift: bool) -> Plan:
        return self._plan._replace(shift=shift)


class _Container(Instance):
    def __init__(self, engine: Engine, spec: Spec) -> None:
        assert spec.layout.backing
        self._engine, self._spec = engine, spec
        self._name = f"kidglove-{os.getpid()}-{os.urandom(4).hex()}"
        self._binds = Binds(spec.layout.backing)
        self._shim: Instance | None = None
        self._client: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        self._is_closed = False
        self._unwatched: list[ProtectiveMount] = []
        self._complaints = memfd_create("complaints")

    def start(self, abilities: Abilities, socket_channel: int | None) -> None:
        spec, engine, binds = self._spec, self._engine, self._binds
        plan = _plan(spec, abilities)
        binds.build((*plan.mounts, Mount(HOST, INIT, PROGRAM)), plan.protective_mounts)
        argv = [
            *(*engine.client(), *_HARDENED, *engine.flags(), f"--name={self._name}"),
            *_limit_flags(spec.policy, abilities),
            *binds.flags(),
            *engine.root(binds.root, binds.root_links),
            *(INIT, "init"),
        ]
        try:
            self._run(argv, plan, abilities, socket_channel)
        except SandboxError:
            if not engine.restore_root(binds.root_links):
                raise
            os.ftruncate(self._complaints, 0)
            os.lseek(self._complaints, 0, os.SEEK_SET)
            self._run(argv, plan, abilities, socket_channel)
        self._unwatched = list(plan.protective_mounts[len(spec.protective_mounts) :])  # over root's private settings
        self.protect(plan.protective_mounts)  # The host may have replaced a file meanwhile.

    def _run(self, argv: list[str], plan: Plan, abilities: Abilities, socket_channel: int | None) -> None:
        spec, engine, binds = self._spec, self._engine, self._binds
        self._client = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            env=engine.environment(),
            cwd="/",
            start_new_session=True,  # out of the way of Ctrl-C
        )
        assert self._client.stdin and self._client.stdout
        is_client = abilities.is_rootless or os.geteuid() == 0
        account = () if is_client else (os.geteuid(), os.getegid(), *os.getgroups())
        try:
            # Once only the shim holds the pipes, its end is init's, however the client ends.
            with self._client.stdin as to_init, self._client.stdout as from_init:
                runtime = Runtime(
                    name=engine.name,
                    argv=(),
                    jail=(Mount(SKELETON, VIEW),),
                    account=account,
                    before=b"".join(_expectation(*each) for each in binds.expected()),
                    pipes=(from_init.fileno(), to_init.fileno()),
                )
                outside = _WithShim(f"container:{engine.name}", plan._replace(runtime=runtime))
                self._shim = outside.launch(spec, socket_channel)
        except PlanError as error:
            self._end_client()
            # Where the pipes just closed, only the engine knows why.
            if "it closed its pipes" in error.reason and (said := self._said()):
                raise SandboxError(f"the sandbox did not start ({engine.name}: {said})") from None
            raise

    def connect(self) -> socket.socket:
        assert self._shim
        try:
            self.protect(self._unwatched)
        except SandboxError:
            self.close()
            raise
        return self._shim.connect()

    def protect(self, protective_mounts: Sequence[ProtectiveMount]) -> None:
        with self._lock:
            if self._is_closed:
                raise SandboxError("the sandbox is no longer running")
            self._binds.keep(protective_mounts)

    def exit_reason(self) -> str | None:
        with self._lock:
            return None if self._is_closed else self._said() or None

    def hang_up(self) -> None:
        if self._shim:
            self._shim.hang_up()

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if self._shim:
                self._shim.close()
            self._end_client()
            self._binds.close()
            os.close(self._complaints)

    def _said(self) -> str:
        start = max(0, os.fstat(self._complaints).st_size - _LONGEST_COMPLAINT)
        return printable(os.pread(self._complaints, _LONGEST_COMPLAINT, start).decode(errors="replace").strip())

    def _end_client(self) -> None:
        """It ends after its container. If it did not end well, the engine is told to remove whatever is left."""
        client, self._client = self._client, None
        if client is None:
            return
        overdue = threading.Timer(_TIMEOUT, client.kill)
        overdue.start()
        status = client.wait()
        overdue.cancel()
        if status:
            try:
                self._engine.call("rm", "--force", self._name)
            except SandboxError:
                pass  # There is no such container.


def _expectation(target: bytes, device: int, inode: int, writable: bool) -> bytes:
    """An engine mounts by name, so init checks what it has mounted."""
    return op("step", target + b" is not what was to be mounted there") + op("expect", target, device, inode, writable)


def _plan(spec: Spec, abilities: Abilities) -> Plan:
    stated, limits = spec.policy.limits, spec.policy.limits.or_defaults()
    without_cpus = Policy._of(spec.policy._layer._replace(limits=stated._replace(cpus=None)))  # the engine's affair
    plan = native.plan(spec._replace(policy=without_cpus), shift=False, as_root=abilities.is_rootless)
    budget = Budget(
        watched_memory=stated.memory if "memory" in abilities.limits else limits.memory,
        watched_pids=stated.pids if "pids" in abilities.limits else limits.pids,
        largest_file=spec.largest_file,
    )
    rules = dict(plan.landlock_rules)
    if os.geteuid() == 0:  # Root owns the kernel's files there, and an engine protects only some.
        rules["/proc"] = landlock.READ
    supervisor = plan.supervisor and plan.supervisor._replace(hears_sockets=True)  # An engine may forbid Landlock.
    return plan._replace(budget=budget, landlock_rules=tuple(rules.items()), supervisor=supervisor)


def _limit_flags(policy: Policy, abilities: Abilities) -> list[str]:
    """As in nested.py, init's watchdog holds commands to the limits, and cgroups to a little more."""
    limits = policy.limits.or_defaults()
    assert limits.memory and limits.pids
    memory = limits.memory + Nested.own_memory
    flags = {
        "memory": [f"--memory={memory}", f"--memory-swap={memory}"],
        "pids": [f"--pids-limit={min(limits.pids + Nested.own_tasks, (1 << 22) - 1)}"],
        "cpus": [f"--cpu-quota={round(limits.cpus * 100_000)}", "--cpu-period=100000"] if limits.cpus else [],
    }
    return [flag for name in sorted(abilities.limits) for flag in flags[name]]
