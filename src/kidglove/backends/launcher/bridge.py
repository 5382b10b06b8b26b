"""The keeper's child where a runtime runs the guest: it starts that runtime, and carries all that crosses to it.

The runtime is confined too. It lives in the sandbox's namespaces and cgroups, as root of a user namespace, and of the
host's files it sees only the *stage*: system folders, what its back end adds, and the sandbox's own view.
"""

from __future__ import annotations

import marshal
import os
import resource
import time

from kidglove.backends.base import LISTENER, OUTGOING
from kidglove.backends.launcher import wire
from kidglove.backends.launcher.plan import (
    HOST_NAME,
    NAMESPACE_STEP,
    VIEW,
    Failure,
    StepError,
    encode,
    failure_of,
    step,
)
from kidglove.backends.launcher.rootfs import Root, attach
from kidglove.backends.launcher.sockets import Sockets
from kidglove.guest import confinement, mux, relay
from kidglove.guest.lean import signal, socket
from kidglove.guest.protocol import ProtocolError
from kidglove.guest.streams import enlarge
from kidglove.linux import mounts, namespaces, privileges, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from kidglove.backends.base import Port
    from kidglove.backends.launcher.plan import Plan
    from kidglove.linux.cgroups import Groups

_MOST_LOOKUPS = 256
_LAST_WORDS = 600
_SAVE_PATIENCE = 100.0


def main(plan: Plan, door: int, groups: Groups, view: Root, socket_channel: int | None, pipes: list[int]) -> NoReturn:
    try:
        try:
            bridge = _Bridge(plan, door, groups, view, socket_channel, pipes)
            bridge.start()
            os.write(door, encode(None))
            bridge.serve()
        except Exception as error:
            os.write(door, encode(failure_of(error)))
    finally:
        os._exit(0)


def _enter_stage(plan: Plan, view: Root) -> None:
    assert plan.runtime
    with step(NAMESPACE_STEP):
        seen = mounts.clone(view.descriptor)
        mounts.follow(seen)  # Later covers arrive, and nothing goes back.
        namespaces.unshare(namespaces.MOUNT | namespaces.CGROUP)
        mounts.stop_propagation()
        mounts.drop_top_of_root()  # this namespace's copy of the view
    stage = Root(plan._replace(mounts=plan.runtime.stage, overlays=()), view.shift, None)
    stage.build()
    with step("handing over the view"):
        attach(seen, mounts.open_beneath(stage.descriptor, VIEW[1:]))
        # The keeper's own mounts hang there. They must come along, since pins are among them, but stay out of reach.
        attach(mounts.create("tmpfs", mounts.READ_ONLY, mode="555"), mounts.open_beneath(seen, "proc"))
    stage.enter()
    with step(NAMESPACE_STEP):
        # From a user namespace further down, all these mounts are locked in place.
        if view.user_namespace is None:
            namespaces.unshare_as_self(namespaces.MOUNT, as_root=True)
        else:
            os.setgroups([])
            namespaces.enter(view.user_namespace)
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)
            namespaces.unshare(namespaces.MOUNT)
        privileges.die_with_parent()


class _Mirror(Sockets):
    """Each socket that the proxy holds here gets a counterpart in the guest's network."""

    carrier: mux.Mux
    connections: relay.Relay

    def asked_for(self, port: Port) -> None:
        if port.kind == LISTENER:
            self.carrier.send(mux.LISTEN, 0, relay.target(port.address, port.number))
        elif port.kind == OUTGOING:
            self.connections.listen(relay.target(port.address, port.number))


class _Bridge:
    def __init__(
        self, plan: Plan, door: int, groups: Groups, view: Root, socket_channel: int | None, pipes: list[int]
    ) -> None:
        assert plan.runtime
        self._plan, self._runtime = plan, plan.runtime
        with step("joining cgroups"):
            groups.join()
        _enter_sandbox_limits(plan)
        self._sockets = None if socket_channel is None else _Mirror(socket_channel, plan.wiring)
        _enter_stage(plan, view)
        confinement.close_all_but([door, *pipes, *(self._sockets.descriptors() if self._sockets else ())])
        if self._runtime.seccomp:
            seccomp.install(self._runtime.seccomp)
        self._door = socket.socket(fileno=door)
        # Pipes, since gVisor cannot save a sandbox that holds one of the host's sockets.
        (its_input, to_guest), (from_guest, its_output) = os.pipe(), os.pipe()
        if pipes:
            from_guest, to_guest = pipes
        self._complaints, its_errors = os.pipe()
        for pipe in (to_guest, from_guest):
            enlarge(pipe)
        os.set_blocking(self._complaints, False)
        self._its_streams = its_input, its_output, its_errors
        self._said = b""
        self._mux = mux.Mux(from_guest, to_guest, self._hear, first=0)
        self._relay = relay.Relay(self._mux)
        self._lookups: dict[int, socket.socket] = {}
        self._answers: dict[int, tuple[int, bytes]] = {}
        self._pid = 0
        self._has_ended = False
        if self._sockets:
            self._sockets.carrier, self._sockets.connections = self._mux, self._relay
        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._mux.watched |= {self._complaints: self._listen_to_complaints, self._child_ended: self._reap}

    def start(self) -> None:
        if not self._runtime.pipes:
            self._pid = self._spawn(self._runtime.argv, self._its_streams)
        self._mux.send(mux.START, 0, marshal.dumps(_settings(self._plan)))
        self._await_ready()

    def serve(self) -> None:
        watched = self._mux.watched
        watched[self._door.fileno()] = self._let_in
        while not self._has_ended:
            proxys = self._sockets.descriptors() if self._sockets else []
            for descriptor in proxys:
                watched[descriptor] = lambda ready=descriptor: self._serve_proxy(ready)  # type: ignore[misc]
            self._mux.turn()
            for descriptor in proxys:
                watched.pop(descriptor, None)
        self._listen_to_complaints()
        raise self._failure("it ended")

    def _serve_proxy(self, ready: int) -> None:
        assert self._sockets
        if ready in self._sockets.descriptors():
            self._sockets.attend({ready})

    def _spawn(self, argv: tuple[str, ...], streams: tuple[int, int, int]) -> int:
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        with step(f"starting {self._runtime.name}"):
            environment = dict(self._runtime.environment)
            ignored = (signal.SIGPIPE, signal.SIGXFSZ)
            return os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsigdef=ignored)

    def _await(self, kind: int, patience: float) -> tuple[int, bytes]:
        deadline = time.monotonic() + patience
        while kind not in self._answers:
            self._reap()
            self._listen_to_complaints()
            if self._has_ended or time.monotonic() > deadline:
                raise self._failure("it ended" if self._has_ended else f"no answer within {patience:g} s")
            self._mux.turn(0.1)
        return self._answers.pop(kind)

    def _await_ready(self) -> None:
        if failed := self._await(mux.READY, self._runtime.patience)[1]:
            raise self._failure(failed[:_LAST_WORDS].decode(errors="replace"))

    def _failure(self, reason: str) -> StepError:
        said = self._said.decode(errors="replace").strip()
        return StepError(Failure(f"running {self._runtime.name}", 0, f"{reason}: {said}" if said else reason))

    def _listen_to_complaints(self) -> None:
        try:
            self._said = (self._said + os.read(self._complaints, 1 << 16))[-_LAST_WORDS:]
        except BlockingIOError:
            pass

    def _reap(self) -> None:
        try:
            os.read(self._child_ended, 4096)
            while ended := os.waitpid(-1, os.WNOHANG)[0]:
                self._has_ended |= ended == self._pid
        except (BlockingIOError, ChildProcessError):
            pass

    def _let_in(self) -> None:
        """One descriptor is a request for the guest. Two ask for its memory to be saved."""
        ends = [socket.socket(fileno=each) for each in wire.receive_descriptors(self._door, 2)]
        if len(ends) == 1:
            self._mux.open(ends[0], mux.REQUEST)
        elif ends:
            self._save(ends[0])

    def _save(self, owner: socket.socket) -> None:
        try:
            self._mux.is_paused = True
            self._mux.send(mux.PAUSE)
            is_worth_it = bool(self._await(mux.PAUSED, _SAVE_PATIENCE)[0])
            if is_worth_it:
                self._run_to_end(self._runtime.save)
            if is_worth_it and self._runtime.resume:
                os.waitpid(self._pid, 0)
                self._pid = self._spawn(self._runtime.resume, self._its_streams)
            self._mux.is_paused = False
            self._mux.send(mux.CONTINUE)
            self._await_ready()
        except StepError as error:
            wire.send(owner, encode(error.failure))
            raise
        wire.send(owner, encode(is_worth_it))

    def _run_to_end(self, argv: tuple[str, ...]) -> None:
        errors = self._its_streams[2]
        if os.waitpid(self._spawn(argv, (0, errors, errors)), 0)[1]:
            self._listen_to_complaints()
            raise self._failure("its memory could not be saved")

    def _hear(self, kind: int, number: int, payload: bytes) -> None:
        if kind == mux.DIAL:
            self._relay.dial(number, payload)
        elif kind == mux.DATAGRAM:
            self._pass_lookup(number, payload)
        elif kind in (mux.READY, mux.PAUSED):
            self._answers[kind] = number, payload
        else:
            raise ProtocolError("a malformed frame")

    def _pass_lookup(self, port: int, question: bytes) -> None:
        if len(self._lookups) >= _MOST_LOOKUPS:
            oldest = self._lookups.pop(next(iter(self._lookups)))
            del self._mux.watched[oldest.fileno()]
            oldest.close()
        try:
            if port not in self._lookups:
                asker = self._lookups[port] = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
                asker.setblocking(False)
                self._mux.watched[asker.fileno()] = lambda: self._pass_answer(port, asker)
            self._lookups[port].sendto(question, (relay.RESOLVER[0].encode(), relay.RESOLVER[1]))
        except OSError:
            pass  # as any datagram may be lost

    def _pass_answer(self, port: int, asker: socket.socket) -> None:
        try:
            answer = asker.recv(relay.LARGEST_DATAGRAM)
        except OSError:
            return
        if not self._mux.is_congested:
            self._mux.send(mux.DATAGRAM, port, answer)


def _settings(plan: Plan) -> dict[str, object]:
    assert plan.runtime
    wiring = plan.wiring
    return dict(plan.runtime.settings) | {
        "host_name": HOST_NAME,
        "listeners": [relay.target(port.address, port.number) for port in wiring.listeners if port.kind == LISTENER],
        "local_networks": wiring.local_networks,
        "name_pool": wiring.name_pool,
        "capabilities": plan.capabilities,
        "landlock_rules": plan.landlock_rules,
        "seccomp": plan.seccomp,
        "largest_file": plan.budget.largest_file,
        "watched_memory": plan.budget.watched_memory,
        "watched_pids": plan.budget.watched_pids,
    }


def _enter_sandbox_limits(plan: Plan) -> None:
    confinement.lower_limit(resource.RLIMIT_NPROC, plan.budget.user_tasks)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if plan.budget.processors:
        os.sched_setaffinity(0, plan.budget.processors)
