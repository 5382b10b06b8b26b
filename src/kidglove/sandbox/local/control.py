"""What a sandbox that a person attends has besides: a socket for `kidglove allow`, and news for that person.

The socket lies in the sandbox's session folder, which no command can reach.
"""

from __future__ import annotations

import _thread
import os
import select

from kidglove.core import wire
from kidglove.core.posix import socket
from kidglove.errors import KidgloveError
from kidglove.network.wiring import PROXY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.sandbox.local.runtime import Runtime

VERSION = 1
SOCKET = "control"
TIMEOUT = 60.0
_TICK = 1.0
_FIRST_EPHEMERAL_PORT = 32768
_TICKS_TO_A_HINT = 3  # A test's server is gone by then.


def at_address(folder: str, use: Callable[[str], object]) -> None:
    """By way of a descriptor, since an address can hold only a short path."""
    handle = os.open(folder, os.O_PATH)
    try:
        use(f"/proc/self/fd/{handle}/{SOCKET}")
    finally:
        os.close(handle)


class Control:
    """`tell` is given each line of news, from another thread."""

    def __init__(self, runtime: Runtime, name: str | None) -> None:
        self.tell: Callable[[str], object] = lambda _: None
        self._runtime, self._name = runtime, name
        self._told = 0  # bytes of the file of refusals
        self._listening: dict[int, int] = {}  # by port, for how many ticks
        self._listener = socket.socket(socket.AF_UNIX)
        at_address(runtime.session.folder, self._listener.bind)
        self._listener.listen(16)
        _thread.start_new_thread(self._run, ())

    def close(self) -> None:
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while not self._runtime.has_ended:
            events = poller.poll(1000 * _TICK)
            if events and events[0][1] & select.POLLHUP:
                break
            try:
                self._answer() if events else self._look()
            except (OSError, EOFError, ValueError):
                pass  # The caller has hung up, or the sandbox is ending.
        self._listener.close()

    def _answer(self) -> None:
        import json

        from kidglove.sandbox.local import widening

        caller = socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
        try:
            caller.settimeout(TIMEOUT)
            facts = {
                "version": VERSION,
                "name": self._name,
                "workspace": self._runtime.origin.folder,
                "pid": os.getpid(),
            }
            wire.send(caller, json.dumps(facts).encode())
            request = json.loads(wire.receive(caller))
            try:
                answer: dict[str, object] = {
                    "notes": widening.widen(self._runtime, **request, is_named=bool(self._name))
                }
            except (KidgloveError, OSError) as error:
                answer = {"error": str(error)}
            wire.send(caller, json.dumps(answer).encode())
        finally:
            caller.close()

    def _look(self) -> None:
        runtime = self._runtime
        with open(runtime.refusals_file or os.devnull, "rb") as file:
            file.seek(self._told)
            lines = file.read().rpartition(b"\n")[0].split(b"\n")
        for line in filter(None, lines):
            self._told += len(line) + 1
            self.tell(line.decode(errors="replace"))
        instance = runtime.contexts[0].instance
        ports = instance.listening_ports() if instance and runtime.egress else set()
        taken = {PROXY.number, *runtime.published.values(), *(runtime.egress.ports() if runtime.egress else ())}
        for port in ports - taken:
            self._listening[port] = self._listening.get(port, 0) + 1
            if self._listening[port] == _TICKS_TO_A_HINT and port < _FIRST_EPHEMERAL_PORT:
                fix = f"kidglove allow --publish {port}"
                runtime.note(
                    f"a server inside listens on port {port}, which your browser cannot reach. To publish it: {fix}"
                )
