"""Keeping traffic for an unlisted host waiting while the owner decides. `deciding.py` is the owner's side."""

from __future__ import annotations

import asyncio
import socket
import time

from kidglove.network.deciding import LONGEST_MESSAGE, YES

MOST_HOSTS = 16
MOST_WAITING = 256  # well under the limit on connections, so that allowed traffic always has room
LONGEST_WAIT = 300.0
AFTER_A_LOOKUP = 60.0


class Holding:
    """Without a `line` to the owner, every answer is no."""

    def __init__(self, line: socket.socket | None) -> None:
        self._line = line
        self._loop = asyncio.get_running_loop()
        # A question stays here until it is answered, even if nobody waits any more: it occupies a thread of the owner.
        self._questions: dict[str, asyncio.Future[bool]] = {}
        self._waiting = 0
        self._looked_up: dict[str, float] = {}
        if line:
            line.setblocking(False)
            self._loop.add_reader(line, self._hear, line)

    def can_ask(self, entry: str) -> bool:
        has_room = entry in self._questions or len(self._questions) < MOST_HOSTS
        return self._line is not None and has_room and self._waiting < MOST_WAITING

    async def ask(self, entry: str) -> bool:
        """`entry` is what `network.allow` lacks."""
        if self._line is None or not self.can_ask(entry):
            return False
        if entry not in self._questions:
            try:
                self._line.send(entry.encode())
            except OSError:
                return False
            self._questions[entry] = self._loop.create_future()
        self._waiting += 1
        try:
            async with asyncio.timeout(LONGEST_WAIT):
                return await asyncio.shield(self._questions[entry])
        except TimeoutError:
            return False
        finally:
            self._waiting -= 1

    def approve_lookup(self, name: str) -> None:
        now = time.monotonic()
        self._looked_up = {each: until for each, until in self._looked_up.items() if until > now}
        self._looked_up[name] = now + AFTER_A_LOOKUP

    def follows_lookup(self, name: str) -> bool:
        return self._looked_up.get(name, 0.0) > time.monotonic()

    def close(self) -> None:
        if self._line:
            self._loop.remove_reader(self._line)
            self._line.close()
            self._line = None
        while self._questions:
            self._questions.popitem()[1].set_result(False)

    def _hear(self, line: socket.socket) -> None:
        try:
            message = line.recv(LONGEST_MESSAGE)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        if not message:
            self.close()
        elif question := self._questions.pop(message[1:].decode(), None):
            question.set_result(message.startswith(YES))
