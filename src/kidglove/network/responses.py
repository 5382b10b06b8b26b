"""Passing a server's response on to the sandbox, without any secret that it echoes."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import h11

from kidglove.network import http_messages
from kidglove.network.destination import Unreachable
from kidglove.network.scrub import Decompressor, Scrubber, scrub

if TYPE_CHECKING:
    from kidglove.network.peer import Peer

_SWITCHING_PROTOCOLS = 101
_WITHOUT_BODY = (204, 304)
# These describe the body as the server sent it.
_ABOUT_THE_BYTES = (b"content-length", b"content-encoding", b"content-md5", b"content-digest")


class NoAnswer(Unreachable):
    pass


async def relay_response(server: Peer, client: Peer, replacements: dict[bytes, bytes]) -> None:
    while isinstance(head := await _head(server), h11.InformationalResponse):
        is_switch = head.status_code == _SWITCHING_PROTOCOLS
        if client.state.their_http_version == b"1.1" or is_switch:
            upgrade = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")] if is_switch else []
            await client.send(_rewritten(head, http_messages.end_to_end(head) + upgrade, replacements))
        if is_switch:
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
