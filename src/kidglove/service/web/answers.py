"""Responses that the routes share: a problem, and a stream."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kidglove.service.problems import Problem, explained
from kidglove.service.service import Service
from kidglove.service.web import access

_REFUSALS = {401: "key", 403: "forbidden", 429: "quota"}


async def noted(service: Service, request: HTTPConnection, error: Exception) -> Problem:
    """Only failures count against an address, so a flood through a shared proxy locks no valid key out."""
    if isinstance(error, ClientDisconnect):
        return Problem(400, "the client hung up")
    problem = explained(error)
    if problem is error and (kind := _REFUSALS.get(problem.status)):
        tenant = getattr(request.state, "tenant", None)
        service.telemetry.refused(kind, problem.message, tenant)
        if tenant is None and (refusal := access.over_strangers_rate(service, request)):
            await asyncio.sleep(1)  # A refusal at once would slow nobody.
            return refusal
    return problem


def failure(problem: Problem, code: str | None = None) -> Response:
    headers = {"Retry-After": str(problem.retry_after)} if problem.retry_after else {}
    return JSONResponse({"code": code or problem.status, "message": problem.message}, problem.status, headers)


async def first_of(*works: Coroutine[Any, Any, None]) -> None:
    """Run them until one ends, and raise what it raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def until_hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Streamed(Response):
    """`cleanup` runs however it ends. If `chunks` fails, the connection is cut, so the client sees no clean end."""

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], cleanup: Callable[[], Awaitable[None]], headers: Mapping[str, str]
    ) -> None:
        self.status_code = 200
        self.init_headers(headers)
        self._chunks, self._cleanup = chunks, cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def pour() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})

        try:
            await first_of(pour(), until_hung_up(receive))
        except Exception as error:
            explained(error)  # which logs a fault of ours
        finally:
            await self._cleanup()
