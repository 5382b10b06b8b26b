"""Getting sockets within a sandbox's network from its back end."""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from typing import TYPE_CHECKING

from kidglove.core.plan import WAKE
from kidglove.core.wire import record
from kidglove.network.byte_streams import readable

if TYPE_CHECKING:
    from kidglove.core.plan import Port

_ADDRESS_SIZE = 16  # struct sockaddr_in


async def handed_over(link: socket.socket) -> tuple[socket.socket, str, int]:
    """From a supervisor, in a sandbox that has no network: the far end of a connection, and where that was to go."""
    await readable(link)
    with link:
        address, descriptors, _, _ = socket.recv_fds(link, _ADDRESS_SIZE, 1)
    if not descriptors:
        raise ConnectionAbortedError
    end = socket.socket(fileno=descriptors[0])
    end.setblocking(False)
    return end, socket.inet_ntoa(address[4:8]), int.from_bytes(address[2:4])


def is_connected(outgoing: socket.socket) -> bool:
    """Such a sandbox's back end has done that itself."""
    return bool(outgoing.getsockname()[1])


class Inside:
    """Answers come in the order of the questions."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._asking = asyncio.Lock()
        self._waiting: deque[asyncio.Future[socket.socket | None]] = deque()
        self._loop.add_reader(channel, self._hear)

    async def open(self, port: Port) -> socket.socket | None:
        """None if the port is taken, or the sandbox has gone."""
        async with self._asking:
            try:
                self._channel.send(record(*port.fields))
            except OSError:
                return None
            self._waiting.append(self._loop.create_future())
            return await self._waiting[-1]

    def close(self) -> None:
        if self._channel.fileno() >= 0:
            self._loop.remove_reader(self._channel)
            self._channel.close()
        while self._waiting:
            self._answer(None)

    def _hear(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        elif data != WAKE:
            self._answer(socket.socket(fileno=descriptors[0]) if descriptors else None)

    def _answer(self, made: socket.socket | None) -> None:
        asker = self._waiting.popleft()
        if made:
            made.setblocking(False)
        if not asker.cancelled():
            asker.set_result(made)
        elif made:
            made.close()
