"""Keeping everyone else out of a sandbox while a person works in it."""

from __future__ import annotations

import threading

from kidglove.core.protocol import HELD_BACK
from kidglove.errors import SandboxError


class TakeoverLock:
    """While `reason` is set, only a thread that is inside `with hold:` is served."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._holders: list[int] = []

    def __enter__(self) -> None:
        self._holders.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._holders.remove(threading.get_ident())

    def check(self) -> None:
        if (reason := self.reason) and threading.get_ident() not in self._holders:
            raise SandboxError(reason)

    def admit(self, op: str) -> dict[str, bool]:
        """What to add to a request. The guest checks too, for one that was on its way when the hold began."""
        if op in HELD_BACK:
            self.check()
        return {"despite_hold": True} if threading.get_ident() in self._holders else {}
