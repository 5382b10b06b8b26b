"""How many sandboxes a pool wants, and when it tries again after a failure. Pure."""

from __future__ import annotations

MOST_SANDBOXES = 10_000
MEMORY = 15.0  # seconds; a peak counts for one to two of these

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_TRIES = 3


class Sizing:
    """`least` spare ones beside those in use, or as many in all as were lately in use at once."""

    def __init__(self, size: int, max_size: int | None) -> None:
        self.least, self.most = size, size if max_size is None else max_size
        for name, value in (("size", self.least), ("max_size", self.most)):
            if type(value) is not int:
                raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
            if not 0 <= value <= MOST_SANDBOXES:
                raise ValueError(f"{name} must be from 0 to {MOST_SANDBOXES:,}")
        if self.most < max(self.least, 1):
            raise ValueError("max_size must be at least 1, and no less than size: raise it")
        self.wanted = size
        self._peak = self._earlier_peak = 0
        self._since = 0.0

    def note(self, in_use: int, now: float) -> None:
        """`in_use` includes the callers who wait."""
        if now - self._since >= MEMORY:
            self._earlier_peak, self._peak, self._since = self._peak, 0, now
        self._peak = max(self._peak, in_use)
        self.wanted = min(self.most, max(self.least + in_use, self._peak, self._earlier_peak))


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0
        self._failures = 0
        self._pause = _FIRST_PAUSE

    def note_failure(self, now: float) -> bool:
        """Whether it is time to tell the callers. Starts that fail together count as one."""
        if now >= self.until:
            self._failures += 1
            self.until = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._failures >= _TRIES
