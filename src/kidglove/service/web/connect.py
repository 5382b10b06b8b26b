"""The Connect protocol with JSON messages, which is all that the SDK uses of it."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service.problems import Problem, cut_off, explained, not_running, unsupported
from kidglove.service.sandboxes import Run
from kidglove.service.service import Service
from kidglove.service.web import access
from kidglove.service.web.answers import Streamed, failure, noted
from kidglove.service.web.fields import Fields, read_body

LARGEST_MESSAGE = 32 << 20
_HEADER_SIZE = 5
_END_OF_STREAM = 2
_STREAM = "application/connect+json"
_QUIETEST = 30.0  # seconds, before a keep-alive is sent
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}

T = TypeVar("T")
Message = dict[str, Any]
Endpoint = Callable[[Service, Request], Awaitable[Response]]
Stream = tuple[AsyncGenerator[Message, None], Callable[[], Awaitable[None]]]  # and what cleans up after it


@dataclass(frozen=True)
class Call:
    run: Run
    user: str | None
    timeout: float | None

    @classmethod
    async def of(cls, service: Service, request: Request, content_type: str) -> Call:
        run = await access.run_by_token(service, request)
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != content_type:
            raise unsupported(f"this call in any encoding but {content_type}")
        timeout = request.headers.get("connect-timeout-ms", "0")
        if not re.fullmatch("[0-9]{1,10}", timeout):
            raise Problem(400, "Connect-Timeout-Ms must be a whole number of up to ten digits")
        return cls(run, access.user_of(request), int(timeout) / 1000 or None)


class Unframer:
    """Splits a request's body into messages. No I/O."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._held += data
        messages = []
        while len(self._held) >= _HEADER_SIZE:
            flags, size = self._held[0], int.from_bytes(self._held[1:_HEADER_SIZE], "big")
            if flags or size > LARGEST_MESSAGE:
                raise Problem(400, f"a message is compressed, or over {LARGEST_MESSAGE >> 20} MiB")
            if len(self._held) < _HEADER_SIZE + size:
                break
            messages.append(bytes(self._held[_HEADER_SIZE : _HEADER_SIZE + size]))
            del self._held[: _HEADER_SIZE + size]
        return messages

    def end(self) -> None:
        if self._held:
            raise Problem(400, "the request ends within a message")


def frame(message: Message, flags: int = 0) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return bytes((flags,)) + len(text).to_bytes(4, "big") + text


def unary(handle: Callable[[Call, Fields], Awaitable[Message]]) -> Endpoint:
    async def endpoint(service: Service, request: Request) -> Response:
        try:
            call = await Call.of(service, request, "application/json")
            answer = await handle(call, Fields.parse(await read_body(request, LARGEST_MESSAGE)))
            await call.run.confirm()
            return JSONResponse(answer)
        except Exception as error:
            problem = await noted(service, request, error)
            return failure(problem, _code(problem))

    return endpoint


def streaming_in(handle: Callable[[Call, AsyncIterator[Fields]], Awaitable[None]]) -> Endpoint:
    async def endpoint(service: Service, request: Request) -> Response:
        try:
            await handle(await Call.of(service, request, _STREAM), _messages(request))
            return Response(frame({}) + _last(None), media_type=_STREAM)
        except Exception as error:
            return Response(_last(await noted(service, request, error)), media_type=_STREAM)

    return endpoint


def streaming_out(begin: Callable[[Call, Fields], Awaitable[Stream]]) -> Endpoint:
    async def endpoint(service: Service, request: Request) -> Response:
        try:
            call = await Call.of(service, request, _STREAM)
            unframer = Unframer()
            asked = unframer.feed(await read_body(request, LARGEST_MESSAGE))
            unframer.end()
            if len(asked) != 1:
                raise Problem(400, "this call takes exactly one message")
            messages, cleanup = await begin(call, Fields.parse(asked[0]))
            return Streamed(_framed(messages), cleanup, {"Content-Type": _STREAM})
        except Exception as error:
            return Response(_last(await noted(service, request, error)), media_type=_STREAM)

    return endpoint


async def or_quiet(news: Callable[[], Awaitable[T]], timeout: float | None) -> AsyncGenerator[T | None, None]:
    """Each result of `news` until the timeout, and None whenever it is time for a keep-alive."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (timeout or float("inf"))
    while loop.time() < deadline:
        waiting = asyncio.ensure_future(news())  # Cancelling it for a keep-alive could lose what it had read.
        try:
            while not (await asyncio.wait([waiting], timeout=min(_QUIETEST, deadline - loop.time())))[0]:
                if loop.time() >= deadline:
                    raise Problem(504, "the stream's timeout has passed")
                yield None
        finally:
            waiting.cancel()
        yield waiting.result()
    raise Problem(504, "the stream's timeout has passed")


async def _messages(request: Request) -> AsyncIterator[Fields]:
    unframer = Unframer()
    async for chunk in request.stream():
        for message in unframer.feed(chunk):
            yield Fields.parse(message)
    unframer.end()


async def _framed(messages: AsyncGenerator[Message, None]) -> AsyncGenerator[bytes, None]:
    problem, pending = None, b""
    try:
        async with aclosing(messages):
            async for message in messages:
                if "end" in message.get("event", ()):  # Nothing follows, so it shares a write with the stream's end.
                    pending = frame(message)
                else:
                    yield frame(message)
    except Exception as error:
        problem = explained(error)
        if problem.message == not_running().message:
            problem = cut_off()
    yield pending + _last(problem)


def _last(problem: Problem | None) -> bytes:
    return frame({"error": {"code": _code(problem), "message": problem.message}} if problem else {}, _END_OF_STREAM)


def _code(problem: Problem) -> str:
    return _CODES.get(problem.status, "internal")
