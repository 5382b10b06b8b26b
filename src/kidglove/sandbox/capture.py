"""Output that is kept for a result."""

from __future__ import annotations

from collections import deque

_SMALL = 4096


class Capture:
    """The limit is on both streams together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.size = 0
        self.cut_short = False
        self.pieces: deque[tuple[int, bytes]] = deque()

    def add(self, output: list[tuple[int, bytes]], *, unlimited: bool = False) -> bool:
        """True the first time that the limit is passed."""
        if self.cut_short:
            return False
        for kind, data in output:
            kept = data if unlimited else data[: max(0, self._limit - self.size)]
            self.size += len(kept)
            self.cut_short |= len(kept) < len(data)
            # Held one by one, tiny writes would take many times their size.
            if self.pieces and self.pieces[-1][0] == kind and len(self.pieces[-1][1]) + len(kept) < _SMALL:
                kept = self.pieces.pop()[1] + kept
            if kept:
                self.pieces.append((kind, kept))
        return self.cut_short

    def has_room_for(self, output: list[tuple[int, bytes]]) -> bool:
        return self.size + sum(len(data) for _, data in output) <= self._limit

    def take(self) -> tuple[int, bytes] | None:
        if not self.pieces:
            return None
        self.size -= len(self.pieces[0][1])
        return self.pieces.popleft()

    def joined(self, kind: int) -> bytes:
        return b"".join([data for each, data in self.pieces if each == kind])
