"""One socket over which a supervisor is given its plan, and then a stream for each request. It works on macOS too."""

from __future__ import annotations

import _thread
import os

from kidglove.backends.base import Instance
from kidglove.core import wire
from kidglove.core.posix import NO_SIGNAL, socket
from kidglove.errors import SandboxError
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from kidglove.core.plan import ProtectiveMount

_TIMEOUT = 120.0
_TAKEN = b"."  # macOS can lose a descriptor that its sender closes while it is on its way.


class Supervised(Instance):
    """Its covers are those that it started with."""

    def __init__(self, door: socket.socket, protective_mounts: Sequence[ProtectiveMount] = ()) -> None:
        door.settimeout(_TIMEOUT)
        self._door = door
        self._covered = {(cover.kind, cover.path) for cover in protective_mounts}
        self._lock = _thread.allocate_lock()

    def start(self, plan: bytes, why_silent: Callable[[], str]) -> None:
        """The supervisor answers with why it failed, or with nothing."""
        try:
            wire.send(self._door, plan)
            failure = wire.receive(self._door).decode(errors="replace")
        except (OSError, EOFError):
            failure = why_silent()
        if failure:
            raise SandboxError(f"the sandbox did not start ({printable(failure)}). `kidglove doctor` checks this host")

    def connect(self) -> socket.socket:
        ours, theirs = wire.pair()
        try:
            with self._lock:
                wire.send_descriptors(self._door, theirs.fileno())
                if not self._door.recv(1):
                    raise EOFError
        except (OSError, EOFError):
            ours.close()
            raise SandboxError("the sandbox is no longer running") from None
        finally:
            theirs.close()
        return ours

    def protect(self, protective_mounts: Sequence[ProtectiveMount]) -> None:
        for cover in protective_mounts:
            if (cover.kind, cover.path) not in self._covered:
                raise SandboxError(f"{printable(cover.path)} is new, and only a new sandbox can protect it")

    def hang_up(self) -> None:
        with self._lock:
            try:
                self._door.shutdown(socket.SHUT_WR)
            except OSError:
                pass

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            try:
                while self._door.recv(1):  # The supervisor's end closes after its last command has been killed.
                    pass
            except OSError:
                pass
            self._door.close()


def acceptor(door: socket.socket) -> Callable[[], int | None]:
    """The supervisor's side, in the form that `Server` takes."""

    def accept() -> int | None:
        try:
            stream = next(iter(wire.receive_descriptors(door, 1)), -1)
            door.send(_TAKEN, NO_SIGNAL)
        except (EOFError, ConnectionError):
            return None
        if stream >= 0:
            os.set_inheritable(stream, False)
        return stream

    return accept
