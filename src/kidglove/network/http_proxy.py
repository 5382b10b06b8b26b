"""HTTP through the proxy. Each request is judged by itself, and written anew for the server."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from itertools import islice

import h11

from kidglove.network import http_messages
from kidglove.network.byte_streams import TIMEOUT, Stream, Tunnel, drain, together
from kidglove.network.destination import Destination, Unreachable
from kidglove.network.http_messages import MAX_HEAD, BadRequest, Peer
from kidglove.network.injection import Secret, inject
from kidglove.network.policy_check import Connection
from kidglove.network.scrub import MAX_PIECE, Decompressor, FrameScrubber, Scrubber, forms, scrub
from kidglove.network.traffic_rules import Admission, Refusal
from kidglove.policy.hosts import Login, is_loopback

_KEEP_ALIVE = 120.0
_LONGEST_REASON = 300
_LARGEST_HELD = 1 << 20  # of a body that may be sent again, and of what a token endpoint takes and gives

_SWITCHING_PROTOCOLS = 101
_WITHOUT_BODY = (204, 304)
# These describe the body as the server sent it.
_ABOUT_THE_BYTES = (b"content-length", b"content-encoding", b"content-md5", b"content-digest")


class HttpSession:
    """The requests on one client connection. With `fixed`, they must all be for that host."""

    def __init__(self, connection: Connection, client: Stream, fixed: Destination | None = None) -> None:
        self._connection = connection
        self._policy_check = connection.policy_check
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
            self._policy_check.failed(self._target, problem)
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
                request = await self._client.next_head(self._policy_check.pacing)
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
        policy_check = self._policy_check
        destination, raw_target = http_messages.aim(request, self._fixed, policy_check.base_urls)
        self._target = destination
        http_messages.check_host(request, destination)
        if http_messages.has_ambiguous_framing(request):
            raise BadRequest("has ambiguous framing")
        admission = await self._connection.admit(destination)
        method, is_websocket = request.method.decode(), http_messages.wants_websocket(request)
        target = self._connection.check_request(
            destination,
            method,
            raw_target.decode("latin-1"),
            websocket=is_websocket,
            overrides=http_messages.method_overrides(request),
        ).encode("latin-1")

        path = target.partition(b"?")[0].decode("latin-1")
        if method == "POST" and (login := policy_check.secrets.login_at(destination, path)):
            await self._exchange_tokens(login, request, destination, target, admission)
            return
        secrets = await policy_check.secrets_for(destination)
        can_repeat = policy_check.secrets.may_renew(secrets) and _is_small(request)
        body = await self._whole_body() if can_repeat else None
        if await self._forward(request, destination, target, admission, secrets, body, may_repeat=can_repeat):
            secrets = await policy_check.secrets_for(destination)
            await self._forward(request, destination, target, admission, secrets, body, may_repeat=False)

    def _outgoing(
        self, request: h11.Request, destination: Destination, target: bytes, secrets: list[Secret]
    ) -> tuple[h11.Request, dict[bytes, bytes], list[str]]:
        """The request for the server, and the rest of what `inject` returns."""
        headers = http_messages.end_to_end(request, b"host")
        replacements: dict[bytes, bytes] = {}
        injected: list[str] = []
        parent = None if destination.tls else self._policy_check.dialer.parent_for(destination, plain_http=True)
        if secrets or (parent and parent.authorization):
            # The answer must be readable, to be scrubbed of any echo of the secret.
            headers = http_messages.end_to_end(request, b"host", b"accept-encoding", b"sec-websocket-extensions")
            headers.append((b"Accept-Encoding", b"identity"))
            headers, replacements, injected = inject(
                headers,
                target,
                secrets,
                protected=destination.tls or is_loopback(destination.host),
                is_reading=request.method in (b"GET", b"HEAD") and not http_messages.method_overrides(request),
            )
        headers.insert(0, (b"Host", http_messages.host_header(destination)))
        if http_messages.wants_websocket(request):
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        if parent:
            target = b"http://" + http_messages.host_header(destination) + target
            if parent.authorization:
                headers.append((b"Proxy-Authorization", parent.authorization))
                # A parent quotes the request in its error pages, and in answer to TRACE.
                replacements |= forms(parent.authorization.removeprefix(b"Basic "), b"concealed")
        return h11.Request(method=request.method, target=target, headers=headers), replacements, injected

    def _record(
        self, request: h11.Request, destination: Destination, target: bytes, admission: Admission, injected: list[str]
    ) -> None:
        method, path = request.method.decode(), target.partition(b"?")[0].decode("latin-1")
        self._policy_check.record(
            "request", target=str(destination), method=method, path=path, rule=admission.rule, credentials=injected
        )

    async def _forward(
        self,
        request: h11.Request,
        destination: Destination,
        target: bytes,
        admission: Admission,
        secrets: list[Secret],
        body: bytes | None,
        *,
        may_repeat: bool,
    ) -> bool:
        """`body` has been read already. True if the answer was dropped, since a newer secret is to be tried."""
        outgoing, replacements, injected = self._outgoing(request, destination, target, secrets)
        is_reused = self._can_reuse(destination)
        server = self._server if is_reused and self._server else await self._connect(destination)
        start = server.encode(outgoing, *(() if body is None else _body_events(body)))
        server.was_asked_for_head = self._is_head
        self._policy_check.charge(admission, start)
        self._record(request, destination, target, admission, injected)

        async def is_dropped() -> bool:
            used = (each for each in secrets if each.name in injected)
            return await self._policy_check.secrets.note_rejected(used) and may_repeat

        response = partial(relay_response, server, self._client, replacements, is_dropped)
        try:
            if http_messages.has_body(request):
                await together(response(), self._send_request(admission, server, start), both=False)
            else:
                await self._send_request(admission, server, start)
                await response()
            if server.state.their_state is h11.SWITCHED_PROTOCOL:
                await self._carry_frames(admission, server, replacements)
        except NoAnswer:
            if is_reused:
                raise ConnectionAbortedError from None  # as a server ends an idle connection: clients retry that
            raise
        if not server.next_cycle():
            self._hang_up_on_server()
        return may_repeat and self._client.state.our_state is h11.SEND_RESPONSE

    async def _carry_frames(self, admission: Admission, server: Peer, replacements: dict[bytes, bytes]) -> None:
        near, far, tunnel = self._client.hand_over(), server.hand_over(), Tunnel()
        try:
            await together(
                tunnel.pump(far, near, FrameScrubber(replacements).feed if replacements else None),
                tunnel.pump(near, far, partial(self._policy_check.charge, admission)),
            )
        except ValueError:
            raise ConnectionAbortedError from None

    async def _whole_body(self) -> bytes:
        try:
            return await _read_body(self._client)
        except (h11.RemoteProtocolError, ValueError):
            raise BadRequest("has a malformed, cut-off or overlong body") from None

    async def _exchange_tokens(
        self, login: Login, request: h11.Request, destination: Destination, target: bytes, admission: Admission
    ) -> None:
        """On a connection of its own, since a refresh goes on even if the client hangs up."""
        secrets = await self._policy_check.secrets_for(destination)
        outgoing, replacements, injected = self._outgoing(request, destination, target, secrets)
        headers = http_messages.end_to_end(outgoing, b"content-length", b"transfer-encoding", b"accept-encoding")

        async def send(body: bytes) -> tuple[int, bytes]:
            server = Peer(h11.CLIENT, await self._connection.connect(destination, plain_http=not destination.tls))
            try:
                framing = [(b"Content-Length", b"%d" % len(body)), (b"Accept-Encoding", b"identity")]
                head = h11.Request(method="POST", target=outgoing.target, headers=headers + framing)
                self._record(request, destination, target, admission, injected)
                await server.write(self._policy_check.charge(admission, server.encode(head, *_body_events(body))))
                while isinstance(answer := await _head(server), h11.InformationalResponse):
                    pass
                encoding = b",".join(http_messages.values(answer, b"content-encoding"))
                pieces = islice(Decompressor(encoding).feed(await _read_body(server)), _LARGEST_HELD // MAX_PIECE * 4)
                return answer.status_code, b"".join(pieces)
            except (h11.ProtocolError, ValueError):
                raise Unreachable("the token endpoint's response is malformed or cut off") from None
            finally:
                server.stream.close()

        status, answer = await self._policy_check.secrets.exchange(login, await self._whole_body(), send)
        answer = scrub(answer, replacements)
        framing = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(answer))]
        await self._client.send(h11.Response(status_code=status, headers=framing), *_body_events(answer))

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
            self._policy_check.charge(admission, data)

    def _can_reuse(self, destination: Destination) -> bool:
        return self._server is not None and self._connected_to == destination and self._server.is_quiet()

    async def _connect(self, destination: Destination) -> Peer:
        self._hang_up_on_server()
        stream = await self._connection.connect(destination, plain_http=not destination.tls)
        self._server, self._connected_to = Peer(h11.CLIENT, stream), destination
        return self._server

    def _hang_up_on_server(self) -> None:
        if self._server:
            self._server.stream.close()
            self._server = None


def _is_small(request: h11.Request) -> bool:
    lengths = http_messages.values(request, b"content-length")
    is_open_ended = any(http_messages.values(request, name) for name in (b"transfer-encoding", b"expect"))
    return not is_open_ended and sum(map(int, lengths)) <= _LARGEST_HELD


def _body_events(body: bytes) -> list[h11.Event]:
    return [*[h11.Data(data=body)] * bool(body), h11.EndOfMessage()]


async def _read_body(peer: Peer) -> bytes:
    body = bytearray()
    while isinstance(event := await peer.next(), h11.Data):
        body += event.data
        if len(body) > _LARGEST_HELD:
            raise ValueError
    return bytes(body)


# Passing a server's response on to the sandbox, without any secret that it echoes.


class NoAnswer(Unreachable):
    pass


async def relay_response(
    server: Peer, client: Peer, replacements: dict[bytes, bytes], is_dropped: Callable[[], Awaitable[bool]]
) -> None:
    """`is_dropped` is asked about a 401."""
    while isinstance(head := await _head(server), h11.InformationalResponse):
        is_switch = head.status_code == _SWITCHING_PROTOCOLS
        if client.state.their_http_version == b"1.1" or is_switch:
            upgrade = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")] if is_switch else []
            await client.send(_rewritten(head, http_messages.end_to_end(head) + upgrade, replacements))
        if is_switch:
            return
    if head.status_code == HTTPStatus.UNAUTHORIZED and await is_dropped():
        return
    if http_messages.has_ambiguous_framing(head):
        raise Unreachable("the server's response has ambiguous framing")
    try:
        if replacements:
            await _relay_scrubbed(head, server, client, replacements)
        else:
            await client.send(_rewritten(head, http_messages.end_to_end(head), replacements))
            while isinstance(event := await server.next(), h11.Data):
                await client.send(event)
        await client.send(h11.EndOfMessage())
    except (h11.ProtocolError, ValueError):
        raise Unreachable("the server's response is malformed or cut off") from None


async def _head(server: Peer) -> h11.Response | h11.InformationalResponse:
    try:
        head = await server.next()
    except (h11.RemoteProtocolError, OSError):
        head = None  # h11's message would quote the response.
    if not isinstance(head, h11.Response | h11.InformationalResponse):
        raise NoAnswer("the server gave no well-formed response")
    return head


async def _relay_scrubbed(head: h11.Response, server: Peer, client: Peer, replacements: dict[bytes, bytes]) -> None:
    if head.status_code in _WITHOUT_BODY or server.was_asked_for_head:
        await client.send(_rewritten(head, http_messages.end_to_end(head), replacements))
        await server.next()
        return
    try:
        decompressor = Decompressor(b",".join(http_messages.values(head, b"content-encoding")) or b"identity")
    except ValueError:
        raise Unreachable("the response is in an encoding that cannot be searched for the credential") from None
    scrubber = Scrubber(replacements)
    await client.send(_rewritten(head, http_messages.end_to_end(head, *_ABOUT_THE_BYTES), replacements))
    while isinstance(event := await server.next(), h11.Data):
        for piece in decompressor.feed(bytes(event.data)):
            if clean := scrubber.feed(piece):
                await client.send(h11.Data(data=clean))
            await asyncio.sleep(0)  # A little input can expand for a long time.
    decompressor.finish()
    if rest := scrubber.finish():
        await client.send(h11.Data(data=rest))


def _rewritten(
    head: h11.Response | h11.InformationalResponse, headers: http_messages.Headers, replacements: dict[bytes, bytes]
) -> h11.Event:
    reason = head.reason
    if replacements:
        reason = scrub(reason, replacements)
        headers = [(name, scrub(value, replacements)) for name, value in headers if scrub(name, replacements) == name]
    return type(head)(status_code=head.status_code, reason=reason, headers=headers)
