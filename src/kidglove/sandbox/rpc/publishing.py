"""Publishing a remote sandbox's port: a listener on this machine's loopback, whose connections are tunnelled."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from kidglove.errors import KidgloveError, SandboxError
from kidglove.sandbox.handle import Tunnel
from kidglove.sandbox.rpc.messages import LONGEST_WAIT
from kidglove.sandbox.threads import in_background

_MOST_CONNECTIONS = 128  # so that visitors leave the sandbox room for commands and files. Others wait.
_CHUNK = 1 << 18
_AFTER_A_FAILURE = 0.1


class PortForwarder:
    def __init__(self, host_port: int, dial: Callable[[], Tunnel]) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", host_port), backlog=_MOST_CONNECTIONS)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise SandboxError(f"cannot publish on 127.0.0.1:{host_port} ({reason}): choose another port") from None
        self.port: int = self._listener.getsockname()[1]
        self._dial = dial
        self._pid = os.getpid()
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self._closed = threading.Event()
        in_background("publish", self._accept)

    def close(self) -> None:
        """Open connections end with the sandbox."""
        if os.getpid() != self._pid:  # A forked child would shut its parent's listener.
            return
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        self._listener.close()

    def _accept(self) -> None:
        while self._room.acquire() and not self._closed.is_set():
            try:
                in_background("publish", self._carry, self._listener.accept()[0])
            except OSError:  # It is closed, or out of descriptors.
                self._room.release()
                self._closed.wait(_AFTER_A_FAILURE)

    def _carry(self, visitor: socket.socket) -> None:
        try:
            with visitor, suppress(KidgloveError, OSError), closing(self._dial()) as tunnel:
                visitor.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                inward = in_background("publish", _pass_in, visitor, tunnel)
                try:
                    # A visitor who has stopped sending is still answered, until the server falls silent.
                    while True:
                        was_sending = inward.is_alive()
                        if data := tunnel.receive(LONGEST_WAIT):
                            visitor.sendall(data)
                        elif not was_sending:
                            break
                finally:
                    visitor.shutdown(socket.SHUT_RDWR)
        finally:
            self._room.release()


def _pass_in(visitor: socket.socket, tunnel: Tunnel) -> None:
    try:
        while data := visitor.recv(_CHUNK):
            tunnel.send(data)
    except ConnectionResetError:
        tunnel.hang_up()
    except OSError:
        pass  # The server may have answered without reading it all.
