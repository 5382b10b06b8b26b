"""The start and the end of a stream of any length, in constant memory. Pure."""

from __future__ import annotations

_NOTICE = b"\n[... %d bytes cut ...]\n"
_CONTINUATION = bytes(range(0x80, 0xC0))
_LONGEST_CHARACTER = 4


class Clip:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size > self._capacity

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._head += data[: self._capacity - len(self._head)]
        self._tail += data[-self._capacity :]
        del self._tail[: -self._capacity]

    def text(self, most: int) -> bytes:
        """At most that many bytes, unless even the notice of the cut is longer. No UTF-8 character is split."""
        most = min(most, self._capacity)
        if self._size <= most:
            return bytes(self._head)
        half = max(0, most - len(_NOTICE % self._size)) // 2
        end, start = half, len(self._tail) - half
        while end > max(0, half - _LONGEST_CHARACTER) and self._head[end] in _CONTINUATION:
            end -= 1
        for _ in range(_LONGEST_CHARACTER):
            start += start < len(self._tail) and self._tail[start] in _CONTINUATION
        head, tail = self._head[:end], self._tail[start:]
        return bytes(head + _NOTICE % (self._size - len(head) - len(tail)) + tail)
