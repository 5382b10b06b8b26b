"""HTTP through the proxy. Each request is judged by itself, and written anew for the server."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING

import h11

from kidglove.network import http_messages
from kidglove.network.destination import Destination, Unreachable
from kidglove.network.http_messages import BadRequest
from kidglove.network.injection import inject
from kidglove.network.peer import MAX_HEAD, Peer
from kidglove.network.refusal import Refusal
from kidglove.network.responses import NoAnswer, relay_response
from kidglove.network.scrub import forms
from kidglove.network.streams import TIMEOUT, Stream, Tunnel, drain, together
from kidglove.network.websocket import FrameScrubber
from kidglove.policy.hosts import is_loopback

if TYPE_CHECKING:
    from kidglove.network.connection import Passage
    from kidglove.network.traffic_rules import Admission

_KEEP_ALIVE = 120.0
_LONGEST_REASON = 300


class Conversation:
    """The requests on one client connection. With `fixed`, they must all be for that host."""

    def __init__(self, passage: Passage, client: Stream, fixed: Destination | None = None) -> None:
        self._passage = passage
        self._checkpoint = passage.checkpoint
        self._client = Peer(h11.SERVER, client)
        self._fixed = fixed
        self._target: object = fixed
        self._server: Peer | None = None
        self._connected_to: Destination | None = None
        self._is_head = False

    async def serve(self) -> Destination | None:
        """Until the connection ends, or asks for a tunnel, whose destination is then returned."""
        try:
            timeout = TIMEOUT
            while request := await self._next_request(timeout):
                if request.method == b"CONNECT":
                    return await self._tunnel_request(request)
                await self._exchange(request)
                if not self._client.next_cycle():
                    break
                timeout = _KEEP_ALIVE
                await asyncio.sleep(0)  # Pipelined requests need no read, and so would never yield.
        except (Refusal, Unreachable) as problem:
            self._checkpoint.failed(self._target, problem)
            await self.decline(problem)
        finally:
            self._hang_up_on_server()
        return None

    async def confirm_tunnel(self) -> None:
        await self._client.send(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
        self._client.hand_over()

    async def decline(self, problem: Refusal | Unreachable) -> None:
        if self._client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError  # A response is under way. Breaking off shows that it is incomplete.
        if isinstance(problem, Refusal):
            status = HTTPStatus.BAD_REQUEST if isinstance(problem, BadRequest) else HTTPStatus.FORBIDDEN
            text = f"kidglove denied connecting to {self._target}: {problem.reason}. To allow it: {problem.fix}"
        else:
            status, text = HTTPStatus.BAD_GATEWAY, f"kidglove: {problem}"
        line = "".join(char if " " <= char <= "~" else "?" for char in text).encode()
        headers = [
            (b"Content-Type", b"text/plain"),
            (b"X-Content-Type-Options", b"nosniff"),
            (b"Content-Length", b"%d" % (len(line) + 1)),
            (b"Connection", b"close"),
        ]
        # Most clients show only the status line of a failed CONNECT, so the explanation goes there too.
        reason = f"{status.phrase} - ".encode() + line[:_LONGEST_REASON]
        body = [] if self._is_head else [h11.Data(data=line + b"\n")]
        await self._client.send(h11.Response(status_code=status, reason=reason, headers=headers), *body)
        await drain(self._client.stream)

    async def _next_request(self, timeout: float) -> h11.Request | None:
        self._target, self._is_head = self._fixed or "a malformed host", False
        try:
            async with asyncio.timeout(timeout):
                request = await self._client.next_head(self._checkpoint.turn)
        except h11.RemoteProtocolError:
            raise BadRequest(f"is not HTTP/1.1, or its head is over {MAX_HEAD >> 10} KiB") from None
        if not isinstance(request, h11.Request):
            return None
        self._is_head = request.method == b"HEAD"
        if len(request.target) + sum(len(name) + len(value) for name, value in request.headers) > MAX_HEAD:
            raise BadRequest(f"has a head of over {MAX_HEAD >> 10} KiB")
        return request

    async def _tunnel_request(self, request: h11.Request) -> Destination:
        if self._fixed or http_messages.has_body(request):
            raise BadRequest("is a CONNECT within a tunnel, or with a body")
        self._target = destination = Destination.parse(request.target, None)
        await self._client.next()  # the end of the empty body
        return destination

    async def _exchange(self, request: h11.Request) -> None:
        checkpoint = self._checkpoint
        destination, raw_target = http_messages.aim(request, self._fixed, checkpoint.base_urls)
        self._target = destination
        http_messages.check_host(request, destination)
        if http_messages.has_ambiguous_framing(request):
            raise BadRequest("has ambiguous framing")
        admission = await self._passage.admit(destination)
        method, is_websocket = request.method.decode(), http_messages.wants_websocket(request)
        target = self._passage.check_request(
            destination,
            method,
            raw_target.decode("latin-1"),
            websocket=is_websocket,
            overrides=http_messages.method_overrides(request),
        ).encode("latin-1")

        headers = http_messages.end_to_end(request, b"host")
        replacements: dict[bytes, bytes] = {}
        injected: list[str] = []
        secrets = checkpoint.secrets_for(destination)
        parent = None if destination.tls else checkpoint.dialer.parent_for(destination, plain_http=True)
        if secrets or (parent and parent.authorization):
            # The answer must be readable, to be scrubbed of any echo of the secret.
            headers = http_messages.end_to_end(request, b"host", b"accept-encoding", b"sec-websocket-extensions")
            headers.append((b"Accept-Encoding", b"identity"))
            protected = destination.tls or is_loopback(destination.host)
            headers, replacements, injected = inject(headers, target, secrets, protected=protected)
        headers.insert(0, (b"Host", http_messages.host_header(destination)))
        if is_websocket:
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        path = target.partition(b"?")[0].decode("latin-1")
        if parent:
            target = b"http://" + http_messages.host_header(destination) + target
            if parent.authorization:
                headers.append((b"Proxy-Authorization", parent.authorization))
                # A parent quotes the request in its error pages, and in answer to TRACE.
                replacements |= forms(parent.authorization.removeprefix(b"Basic "), b"concealed")

        is_reused = self._can_reuse(destination)
        server = self._server if is_reused and self._server else await self._connect(destination)
        head = server.encode(h11.Request(method=request.method, target=target, headers=headers))
        server.was_asked_for_head = self._is_head
        checkpoint.charge(admission, len(head))
        checkpoint.record(
            "request", target=str(destination), method=method, path=path, rule=admission.rule, credentials=injected
        )
        try:
            await self._carry(request, admission, server, head, replacements)
        except NoAnswer:
            if is_reused:
                raise ConnectionAbortedError from None  # as a server ends an idle connection: clients retry that
            raise
        if not server.next_cycle():
            self._hang_up_on_server()

    async def _carry(
        self, request: h11.Request, admission: Admission, server: Peer, head: bytes, replacements: dict[bytes, bytes]
    ) -> None:
        if http_messages.has_body(request):
            response = relay_response(server, self._client, replacements)
            await together(response, self._send_request(admission, server, head), both=False)
        else:
            await self._send_request(admission, server, head)
            await relay_response(server, self._client, replacements)
        if server.state.their_state is h11.SWITCHED_PROTOCOL:

            def charged(data: bytes) -> bytes:
                self._checkpoint.charge(admission, len(data))
                return data

            near, far, tunnel = self._client.hand_over(), server.hand_over(), Tunnel()
            try:
                await together(
                    tunnel.pump(far, near, FrameScrubber(replacements).feed if replacements else None),
                    tunnel.pump(near, far, charged),
                )
            except ValueError:
                raise ConnectionAbortedError from None

    async def _send_request(self, admission: Admission, server: Peer, data: bytes) -> None:
        while True:
            try:
                await server.write(data)
            except OSError:
                return  # It may have answered before hanging up.
            if server.state.our_state is not h11.SEND_BODY:
                return
            try:
                event = await self._client.next()
            except h11.RemoteProtocolError:
                raise BadRequest("has a malformed or cut-off body") from None
            # Trailers are dropped: they are headers that no rule has seen.
            data = server.encode(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            self._checkpoint.charge(admission, len(data))

    def _can_reuse(self, destination: Destination) -> bool:
        return self._server is not None and self._connected_to == destination and self._server.is_quiet()

    async def _connect(self, destination: Destination) -> Peer:
        self._hang_up_on_server()
        stream = await self._passage.connect(destination, plain_http=not destination.tls)
        self._server, self._connected_to = Peer(h11.CLIENT, stream), destination
        return self._server

    def _hang_up_on_server(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None
