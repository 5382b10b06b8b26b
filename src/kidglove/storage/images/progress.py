"""One line on a terminal that says how far a pull has come."""

from __future__ import annotations

import os
import time

from kidglove.policy.units import format_size
from kidglove.text import printable

_CLEAR_LINE = "\r\x1b[K"
_INTERVAL = 0.1
_BAR = 20


class Progress:
    """Silent unless it is wanted and stderr is a terminal. It leaves no trace there."""

    def __init__(self, wanted: bool) -> None:
        self._shown = wanted and os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._next = 0.0

    def say(self, text: str) -> None:
        self._next = 0.0
        self._draw(f"kidglove: {text}")

    def count(self, text: str, done: int, total: int) -> None:
        if done >= total or time.monotonic() >= self._next:
            self._next = time.monotonic() + _INTERVAL
            bar = "#" * min(_BAR, _BAR * done // max(total, 1))
            self._draw(f"kidglove: [{bar:<{_BAR}}] {format_size(done)} of {format_size(total)}, {text}")

    def _draw(self, line: str) -> None:
        if self._shown:
            try:
                width = os.get_terminal_size(2).columns or 80
                os.write(2, (_CLEAR_LINE + printable(line)[: width - 1]).encode())
            except OSError:
                self._shown = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")
