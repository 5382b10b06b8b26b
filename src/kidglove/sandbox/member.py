"""One sandbox of a pool: whether it still works, and the form in which a caller gets it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from kidglove.errors import SandboxError
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from kidglove.sandbox.local.runtime import Runtime
    from kidglove.sandbox.results import Denial


class Claimed(Sandbox):
    """Closing it, or dropping it, frees its place."""

    def __init__(self, runtime: Runtime, free: Callable[[Runtime], None]) -> None:
        self._handle, self._free = LocalHandle(runtime), free
        self._closer = weakref.finalize(self, _close, runtime, free)

    def close(self) -> list[Denial]:
        self._closer.detach()
        return _close(self._handle.runtime, self._free)


def _close(runtime: Runtime, free: Callable[[Runtime], None]) -> list[Denial]:
    try:
        return runtime.close()
    finally:
        free(runtime)


def is_running(member: Runtime) -> bool:
    """Only a living guest can be handed a stream."""
    instance = member.context.instance
    if member.has_ended or instance is None:
        return False
    try:
        instance.connect().close()
    except (SandboxError, OSError):
        return False
    return True


def is_fit(member: Runtime) -> bool:
    """No command has run in it, so a denial can only say that its proxy has ended."""
    return is_running(member) and not member.network_denials(float("inf"))
