"""Passing HTTP and WebSocket requests to a server inside a sandbox.

Each request is parsed and gets a connection of its own, so a front proxy that reuses its connections for several
host names cannot lead one sandbox's request into another.
"""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress

import h11
from starlette.requests import HTTPConnection, Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES

from kidglove.sandbox.rpc.messages import Ended
from kidglove.sandbox.validation import LAST_PORT
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Run
from kidglove.service.service import Service
from kidglove.service.web import access, interpreter
from kidglove.service.web.answers import failure, first_of, noted, until_hung_up

_CHUNK = 1 << 16
_LARGEST_MESSAGE = 16 << 20
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_OURS = {b"host", b"expect", b"e2b-sandbox-id", b"e2b-sandbox-port", access.TRAFFIC_HEADER.encode()}

Headers = list[tuple[bytes, bytes]]


async def forward(service: Service, scope: Scope, receive: Receive, send: Send, sandbox: str, port: int) -> None:
    request, forwarding = HTTPConnection(scope), None
    try:
        if is_interpreter := interpreter.is_addressed(service, sandbox, port):
            interpreter.require_token(service, request, sandbox)
        run = await access.run_for_visitor(service, request, sandbox)
        if not 0 < port <= LAST_PORT:
            raise Problem(400, f"a port is a number from 1 to {LAST_PORT}")
        with run.port_connection():
            ref = await _dial(run, port)
            if ref is None and is_interpreter:
                await interpreter.start(run)
                ref = await _dial(run, port)
            if ref is None:
                raise Problem(502, f"the sandbox is running, but its port is not open: {port}")
            forwarding = _Forwarding(run, ref, request, port)
            if is_interpreter:
                forwarding.headers += interpreter.environment_headers(run)
            if scope["type"] == "websocket":
                await forwarding.carry_websocket(WebSocket(scope, receive, send))
            else:
                await forwarding.carry_http(Request(scope, receive), send)
    except Exception as error:
        if isinstance(error, h11.ProtocolError | WebSocketException | ConnectionError | EOFError):
            problem = Problem(502, f"port {port} gave no valid answer")
        else:
            problem = await noted(service, request, error)
        if not (forwarding and forwarding.has_answered):
            await failure(problem)(scope, receive, send)
    finally:
        if forwarding:
            await run.release(forwarding.ref)


async def _dial(run: Run, port: int) -> int | None:
    try:
        return (await run.call("dial_port", port=port)).get("ref", int)
    except ConnectionRefusedError:
        return None


class _Forwarding:
    def __init__(self, run: Run, ref: int, request: HTTPConnection, port: int) -> None:
        self.ref = ref
        self.has_answered = False
        self._run = run
        scope, mask = request.scope, run.managed.record.host_mask
        self._host = mask.replace("${PORT}", str(port)) if mask else request.headers.get("host", "localhost")
        self._target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        self.headers = [each for each in _end_to_end(scope["headers"]) if each[0] not in _OURS]

    async def carry_http(self, request: Request, send: Send) -> None:
        inner = h11.Connection(h11.CLIENT)
        headers = [(b"host", self._host.encode("latin-1")), (b"connection", b"close"), *self.headers]
        if "transfer-encoding" in request.headers:
            headers.append((b"transfer-encoding", b"chunked"))

        async def ask() -> None:
            with suppress(BrokenPipeError, Ended):  # It may answer without reading all.
                await self._write(inner.send(h11.Request(method=request.method, target=self._target, headers=headers)))
                async for data in request.stream():
                    await self._write(inner.send(h11.Data(data)))
                await self._write(inner.send(h11.EndOfMessage()))
            await until_hung_up(request.receive)

        async def answer() -> None:
            while not isinstance(event := inner.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    inner.receive_data(await self._run.read(self.ref))
                elif isinstance(event, h11.Response):
                    if event.status_code > 599:
                        raise EOFError
                    self.has_answered = True
                    head = {"status": event.status_code, "headers": _end_to_end(event.headers)}
                    await send({"type": "http.response.start", **head})
                elif isinstance(event, h11.Data):
                    await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
                elif not isinstance(event, h11.InformationalResponse):
                    raise EOFError
            await send({"type": "http.response.body", "body": b""})

        await first_of(ask(), answer())

    async def carry_websocket(self, outer: WebSocket) -> None:
        """The library's client wants a socket, so one end of a pair stands in for the sandbox's."""
        near, far = socket.socketpair()
        far.setblocking(False)
        loop = asyncio.get_running_loop()

        async def inward() -> None:
            with suppress(Exception):  # The library notices, when the way outward ends too.
                while data := await loop.sock_recv(far, _CHUNK):
                    await self._write(data)

        async def outward() -> None:
            with suppress(Exception):
                while data := await self._run.read(self.ref):
                    await loop.sock_sendall(far, data)
            with suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)

        pumps = [asyncio.create_task(inward()), asyncio.create_task(outward())]
        headers = [(name.decode(), value.decode("latin-1")) for name, value in self.headers]
        try:
            async with connect(
                f"ws://{self._host}{self._target.decode('latin-1')}",
                sock=near,  # With this it dials nothing, and follows no redirect.
                additional_headers=[each for each in headers if not each[0].startswith("sec-websocket-")],
                subprotocols=outer.scope["subprotocols"] or None,
                user_agent_header=None,
                compression=None,
                ping_interval=None,
                max_size=_LARGEST_MESSAGE,
                max_queue=2,
            ) as inner:
                self.has_answered = True
                await outer.accept(inner.subprotocol)
                with suppress(ConnectionClosed, WebSocketDisconnect):
                    await first_of(_messages_in(outer, inner), _messages_out(inner, outer))
        except ValueError:
            raise EOFError from None
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)
            near.close()
            far.close()

    async def _write(self, data: bytes | None) -> None:
        if data:
            await self._run.call("write", data, ref=self.ref)


async def _messages_in(outer: WebSocket, inner: ClientConnection) -> None:
    while (message := await outer.receive())["type"] == "websocket.receive":
        await inner.send(message["bytes"] if message.get("text") is None else message["text"])


async def _messages_out(inner: ClientConnection, outer: WebSocket) -> None:
    with suppress(ConnectionClosed):
        async for message in inner:
            await (outer.send_text(message) if isinstance(message, str) else outer.send_bytes(message))
    code = inner.close_code or 0
    await outer.close(code if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000 else 1001, inner.close_reason)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    given = list(headers)
    is_chunked = any(name == b"transfer-encoding" for name, _ in given)
    return [each for each in given if each[0] not in _HOP_BY_HOP and not (is_chunked and each[0] == b"content-length")]
