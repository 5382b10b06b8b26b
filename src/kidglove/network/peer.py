"""One side of an HTTP/1.1 connection."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

import h11

if TYPE_CHECKING:
    from kidglove.network.streams import Stream

MAX_HEAD = 1 << 16
STALL = 900.0  # A model may think this long before its first byte. Nothing may be silent for longer.
_PIECES_IN_A_TURN = 16
_SMALL_HEAD = 4096


class Peer:
    def __init__(self, role: type[h11.CLIENT | h11.SERVER], stream: Stream) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self.was_asked_for_head = False
        self._pieces = 0

    async def next_head(self, turn: asyncio.Lock) -> Any:
        """A large head can take tens of milliseconds to judge. Those that share a `turn` get the loop one at a time."""
        while True:
            if len(self.state.trailing_data[0]) > _SMALL_HEAD:
                async with turn:
                    await asyncio.sleep(0)
            if (event := self.state.next_event()) is not h11.NEED_DATA:
                return event
            self.state.receive_data(await self.stream.read())

    async def next(self) -> Any:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(STALL):
                self.state.receive_data(await self.stream.read())
        if isinstance(event, h11.Data):
            self._pieces += 1
            if not self._pieces % _PIECES_IN_A_TURN:
                await asyncio.sleep(0)  # One read can hold thousands of tiny chunks, and others are waiting.
        return event

    def encode(self, *events: h11.Event) -> bytes:
        return b"".join([self.state.send(event) or b"" for event in events])

    async def send(self, *events: h11.Event) -> None:
        await self.write(self.encode(*events))

    async def write(self, data: bytes) -> None:
        if data:
            async with asyncio.timeout(STALL):
                await self.stream.write(data)

    def next_cycle(self) -> bool:
        """False if the connection cannot carry another request."""
        if self.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.state.start_next_cycle()
        return True

    def is_quiet(self) -> bool:
        """Bytes that nobody asked for would be taken for the answer to the next request."""
        return not self.state.trailing_data[0] and self.stream.is_quiet()

    def hand_over(self) -> Stream:
        """Once it has stopped being HTTP."""
        self.stream.unread(self.state.trailing_data[0])
        return self.stream
