"""The keeper's child where a runtime runs the guest: it starts that runtime, and carries all that crosses to it.

Whatever comes from the runtime is untrusted. It can fill the streams that the owner opened, reach the keeper's
loopback, and give a reason for failing, which is passed on as text. Any other frame ends the sandbox.
"""

from __future__ import annotations

import marshal
import os
import time

from kidglove.backends.launcher import stage
from kidglove.backends.launcher.crossing import Lookups, Mirror
from kidglove.backends.launcher.runtime_process import LAST_WORDS, RuntimeProcess
from kidglove.core import wire
from kidglove.core.plan import HOST_NAME, LISTENER, StepError, encode, failure_of, step
from kidglove.core.posix import enlarge, socket
from kidglove.core.protocol import ProtocolError
from kidglove.guest import mux, relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from kidglove.backends.launcher.rootfs import Root
    from kidglove.core.linux.cgroups import Groups
    from kidglove.core.plan import Plan, Runtime

_PAUSE_PATIENCE = 100.0
_SAVE_PATIENCE = 600.0


def main(plan: Plan, door: int, groups: Groups, view: Root, socket_channel: int | None, pipes: list[int]) -> NoReturn:
    try:
        try:
            assert plan.runtime
            with step("joining cgroups"):
                groups.join()
            mirror = None if socket_channel is None else Mirror(socket_channel, plan.wiring)
            stage.enter(plan, view, kept=[door, *pipes, *(mirror.descriptors() if mirror else ())])
            bridge = _Bridge(plan.runtime, door, pipes)
            bridge.start(_settings(plan))
            os.write(door, encode(None))
            bridge.serve(mirror)
        except Exception as error:
            os.write(door, encode(failure_of(error)))
    finally:
        os._exit(0)


class _Bridge:
    def __init__(self, runtime: Runtime, door: int, pipes: list[int]) -> None:
        self._runtime = runtime
        self._door = socket.socket(fileno=door)
        # Pipes, since gVisor cannot save a sandbox that holds one of the host's sockets.
        (its_input, to_guest), (from_guest, its_output) = os.pipe(), os.pipe()
        if pipes:
            from_guest, to_guest = pipes
        for pipe in (to_guest, from_guest):
            enlarge(pipe)
        self._process = RuntimeProcess(runtime, its_input, its_output)
        self._mux = mux.Mux(from_guest, to_guest, self._hear, first=0)
        self._mux.watched |= dict.fromkeys(self._process.descriptors(), self._process.attend)
        self._relay = relay.Relay(self._mux)
        self._lookups = Lookups(self._mux)
        self._answers: dict[int, tuple[int, bytes]] = {}

    def start(self, settings: dict[str, object]) -> None:
        if not self._runtime.pipes:
            self._process.start(self._runtime.argv)
        self._mux.send(mux.START, 0, marshal.dumps(settings))
        self._await_ready()

    def serve(self, mirror: Mirror | None) -> NoReturn:
        self._mux.watched[self._door.fileno()] = self._let_in
        if mirror:
            mirror.join(self._mux, self._relay)
        while not self._process.has_ended:
            self._mux.turn()
        raise self._process.failure("it ended")

    def _hear(self, kind: int, number: int, payload: bytes) -> None:
        if kind == mux.DIAL:
            self._relay.dial(number, payload)
        elif kind == mux.DATAGRAM:
            self._lookups.ask(number, payload)
        elif kind in (mux.READY, mux.PAUSED):
            self._answers[kind] = number, payload[:LAST_WORDS]
        else:
            raise ProtocolError("a malformed frame")

    def _await(self, kind: int, timeout: float) -> tuple[int, str]:
        deadline = time.monotonic() + timeout
        while kind not in self._answers:
            self._process.attend()
            if self._process.has_ended:
                raise self._process.failure("it ended")
            if time.monotonic() > deadline:
                raise self._process.failure(f"no answer within {timeout:g} s")
            self._mux.turn(0.1)
        number, said = self._answers.pop(kind)
        return number, said.decode(errors="replace")

    def _await_ready(self) -> None:
        if failed := self._await(mux.READY, self._runtime.timeout)[1]:
            raise self._process.failure(failed)

    def _let_in(self) -> None:
        """One descriptor is a request for the guest. Two ask for its memory to be saved."""
        ends = [socket.socket(fileno=each) for each in wire.receive_descriptors(self._door, 2)]
        if len(ends) == 1:
            self._mux.open(ends[0], mux.REQUEST)
        elif ends:
            try:
                wire.send(ends[0], encode(self._save()))
            except StepError as error:
                wire.send(ends[0], encode(error.failure))
                raise
            except ConnectionError:
                pass  # The owner was interrupted.

    def _save(self) -> bool | str:
        """Whether there were processes to save, or why they cannot be."""
        self._mux.is_paused = True
        self._mux.send(mux.PAUSE)
        has_processes, obstacle = self._await(mux.PAUSED, _PAUSE_PATIENCE)
        if has_processes and not obstacle:
            self._process.save(_SAVE_PATIENCE)
        self._mux.is_paused = False
        self._mux.send(mux.CONTINUE)
        self._await_ready()
        return obstacle or bool(has_processes)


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
