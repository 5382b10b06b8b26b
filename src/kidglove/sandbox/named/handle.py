"""A named sandbox, from another process."""

from __future__ import annotations

from kidglove.core.posix import socket
from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.sandbox.named import directory
from kidglove.sandbox.results import Denial
from kidglove.sandbox.rpc.client import RemoteHandle
from kidglove.sandbox.rpc.messages import Answer, unpacked
from kidglove.sandbox.rpc.over_socket import SocketTransport, read_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

VERSION = 2  # of the daemon's greeting and calls


class NamedHandle(RemoteHandle):
    """One connection. The sandbox does not expire while it is open."""

    transport: SocketTransport

    def __init__(self, name: str, stream: socket.socket, timeout: float | None = None) -> None:
        """It takes the stream over. Raises EOFError if the daemon was on its way out."""
        try:
            greeting = _greeting(name, stream, timeout)
        except BaseException:
            stream.close()
            raise
        super().__init__(SocketTransport(stream, name), name)
        self.take_description(greeting)
        self.facts = greeting.fields
        self.ticket: str | None = None  # With one, what starts is the command that it was issued for.

    @classmethod
    def find(cls, name: str, timeout: float | None = None) -> NamedHandle | None:
        stream = directory.connect(name)
        try:
            return None if stream is None else cls(name, stream, timeout)
        except EOFError:
            return None

    @classmethod
    def open(cls, name: str, timeout: float | None = None) -> NamedHandle:
        if handle := cls.find(name, timeout):
            return handle
        if stale := directory.Claim.take(name):
            stale.give_up()
        raise KidgloveError(
            f"no sandbox named {name} is running: see `kidglove ps`, or start it with `kidglove run --name {name}`"
        )

    @staticmethod
    def refuse(what: str) -> NoReturn:
        raise PolicyError(f"{what} needs a sandbox of this process's own, and not a named one")

    def call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        ticket = {"ticket": self.ticket} if operation == "start" else {}
        return super().call(operation, data, **fields, **ticket)

    def publish(self, port: int, host_port: int) -> int:
        """The daemon listens, so the port outlasts this connection."""
        return self.call("publish", port=port, host_port=host_port).get("bound", int)

    def path_refusal(self, path: str, use: str) -> Denial | None:
        """As `path_checks.refusal`."""
        return next(iter(self.call("check_path", path=path, use=use).denials()), None)

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> NoReturn:
        self.refuse("a snapshot")

    def reset(self, snapshot: object = None) -> NoReturn:
        self.refuse("a reset")

    def fork(self) -> NoReturn:
        self.refuse("a fork")

    def stop(self) -> list[Denial]:
        """End the sandbox. Returns the denials that no result has reported."""
        return self.call("stop").denials()

    def close(self) -> list[Denial]:
        """Hang up, which ends the commands that are still running. The sandbox goes on."""
        self.mark_closed()
        self.transport.close()
        return []


def _greeting(name: str, stream: socket.socket, timeout: float | None) -> Answer:
    stream.settimeout(timeout)
    try:
        line = read_frame(stream)[0]
    except TimeoutError:
        pid = directory.peer_of(stream)[0]
        raise SandboxError(f"{name} does not answer: it is still starting, or process {pid} is stopped") from None
    stream.settimeout(None)
    try:
        greeting = Answer(*unpacked(line))
    except SandboxError:
        greeting = Answer({})
    if greeting.checked().fields.get("version") != VERSION:
        raise SandboxError(f"another version of kidglove started {name}: end process {directory.peer_of(stream)[0]}")
    return greeting
