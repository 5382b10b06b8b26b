"""Connections that have shown no key yet. Each costs a descriptor, and uvicorn would wait for them for ever."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from starlette.requests import HTTPConnection
from uvicorn.protocols.http.h11_impl import H11Protocol

_TIMEOUT = 30.0
_ADMIT = "admit"


def admit(request: HTTPConnection) -> None:
    """Its connection may stay."""
    if leave := request.scope.get("state", {}).get(_ADMIT):
        leave()


def protocol(room: int, timeout: float = _TIMEOUT) -> type[asyncio.Protocol]:
    """HTTP that cuts a connection unless it is admitted in time. When over `room` wait, the oldest goes."""
    waiting: dict[H11Protocol, asyncio.TimerHandle] = {}

    def leave(connection: H11Protocol) -> None:
        if timer := waiting.pop(connection, None):
            timer.cancel()

    def cut(connection: H11Protocol) -> None:
        leave(connection)
        connection.transport.abort()

    class Watched(H11Protocol):
        def __init__(self, *, app_state: dict[str, Any], **rest: Any) -> None:
            super().__init__(app_state=app_state | {_ADMIT: partial(leave, self)}, **rest)

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            waiting[self] = asyncio.get_running_loop().call_later(timeout, cut, self)
            if len(waiting) > room:
                cut(next(iter(waiting)))

        def connection_lost(self, exc: Exception | None) -> None:
            leave(self)
            super().connection_lost(exc)

    return Watched
