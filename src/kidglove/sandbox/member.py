"""One sandbox of a pool: whether it still works, and the form in which a caller gets it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from kidglove.errors import SandboxError
from kidglove.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from kidglove.sandbox.core import Core
    from kidglove.sandbox.results import Denial


class Claimed(Sandbox):
    """Closing it, or dropping it, frees its place."""

    def __init__(self, core: Core, free: Callable[[Core], None]) -> None:
        self._core, self._free = core, free
        self._closer = weakref.finalize(self, _close, core, free)

    def close(self) -> list[Denial]:
        self._closer.detach()
        return _close(self._core, self._free)


def _close(core: Core, free: Callable[[Core], None]) -> list[Denial]:
    try:
        return core.close()
    finally:
        free(core)


def is_running(member: Core) -> bool:
    """Only a living guest can be handed a stream."""
    instance = member.wing.instance
    if member.has_ended or instance is None:
        return False
    try:
        instance.connect().close()
    except (SandboxError, OSError):
        return False
    return True


def is_fit(member: Core) -> bool:
    """No command has run in it, so a denial can only say that its proxy has ended."""
    return is_running(member) and not member.network_denials(float("inf"))
