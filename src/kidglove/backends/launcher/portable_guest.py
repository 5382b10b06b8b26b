"""What `portable.py` starts. Its door is its standard input."""

from __future__ import annotations

import marshal
import os
import resource

from kidglove.backends.launcher import door
from kidglove.core import wire
from kidglove.core.posix import signal, socket
from kidglove.guest import processes
from kidglove.guest.server import Server
from kidglove.guest.spawn import Spawner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.guest.spawn import Account


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    largest_file, respelled = marshal.loads(wire.receive(channel))
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if largest_file and (hard == resource.RLIM_INFINITY or largest_file < hard):
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    # It is among its commands, so `pkill python` reaches it. Handling these also undoes an owner's ignoring them.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    server = Server(channel.fileno(), door.acceptor(channel), _Respelling(respelled), {}, None)
    for stream in (0, 2):
        os.dup2(1, stream)
    wire.send(channel, b"")
    try:
        server.serve()
    finally:
        processes.kill_all(processes.descendants)
        os._exit(0)


class _Respelling(Spawner):
    def __init__(self, respelled: tuple[tuple[str, str], ...]) -> None:
        super().__init__(None, None)
        self._respelled = [(old.encode(), new.encode()) for old, new in respelled]

    def command(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        streams: list[int],
        terminal: int,
        account: Account | None = None,
    ) -> int:
        for old, new in self._respelled:
            env = {name: value.replace(old, new) for name, value in env.items()}
        return super().command(argv, env, streams, terminal, account)
