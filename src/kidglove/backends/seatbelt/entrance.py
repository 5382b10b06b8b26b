"""The proxy's port. macOS has no private loopback, so each sandbox gets a free port on the host's."""

from __future__ import annotations

import os
import socket
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from kidglove.core import wire

if TYPE_CHECKING:
    from kidglove.core.plan import Port

_BACKLOG = 128


class Entrance:
    """It stands in for the `planned` listener. The port stays ours until `close`, so nothing else can take it."""

    def __init__(self, channel: int, planned: Port) -> None:
        self._planned = planned
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self._channel = socket.socket(fileno=os.dup(channel))
        self._channel.settimeout(None)
        self.port: int = self._listener.getsockname()[1]
        self.respelled = f"{planned.address}:{planned.number}", f"127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._serve, name="kidglove-entrance", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        """The proxy asks for one socket at a time, as `core/c/network.c` describes, and gets no other."""
        with suppress(OSError):
            while request := self._channel.recv(4096):
                if request == wire.record(*self._planned.fields):
                    wire.send_descriptors(self._channel, self._listener.fileno())
                else:
                    self._channel.send(b".")

    def close(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._channel.close()
        self._listener.close()
