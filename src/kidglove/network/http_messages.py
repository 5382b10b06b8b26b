"""Judging and rewriting the heads of HTTP messages. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

import h11

from kidglove.network.destination import Destination
from kidglove.network.refusal import Refusal
from kidglove.network.wiring import ROUTES, is_proxy
from kidglove.policy.hosts import authority

Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

_PORTS = {b"http": 80, b"https": 443}
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer upgrade".split()
)
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


class BadRequest(Refusal):
    def __init__(self, what: str) -> None:
        super().__init__(f"the request {what}", "send well-formed HTTP/1.1")


def values(head: Head, name: bytes) -> list[bytes]:
    return [value for each, value in head.headers if each == name]


def tokens(head: Head, name: bytes) -> set[bytes]:
    return {token.strip().lower() for value in values(head, name) for token in value.split(b",")}


def has_ambiguous_framing(head: Head) -> bool:
    """Two servers could disagree on where it ends, and so on what the next request is. h11 lets this pass."""
    is_chunked = bool(values(head, b"transfer-encoding"))
    return is_chunked and (bool(values(head, b"content-length")) or head.http_version < b"1.1")


def has_body(request: h11.Request) -> bool:
    return bool(values(request, b"transfer-encoding")) or any(map(int, values(request, b"content-length")))


def wants_websocket(request: h11.Request) -> bool:
    return tokens(request, b"upgrade") == {b"websocket"}


def method_overrides(request: h11.Request) -> list[str]:
    return [value.decode("latin-1").upper() for name in _METHOD_OVERRIDES for value in values(request, name)]


def end_to_end(head: Head, *without: bytes) -> Headers:
    """The headers to pass on. `Connection` names more to drop, but may not thereby change the framing."""
    dropped = _HOP_BY_HOP | (tokens(head, b"connection") - _FRAMING) | set(without)
    return [(name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped]


def host_header(destination: Destination) -> bytes:
    usual = 443 if destination.tls else 80
    return authority(destination.host, destination.port).removesuffix(f":{usual}").encode()


def split_url(url: bytes) -> tuple[Destination, bytes]:
    scheme, _, rest = url.partition(b"://")
    if scheme.lower() not in _PORTS:
        raise BadRequest("is not for an http or https URL")
    end = min((at for mark in b"/?" if (at := rest.find(mark)) >= 0), default=len(rest))
    destination = Destination.parse(rest[:end], _PORTS[scheme.lower()], tls=scheme.lower() == b"https")
    return destination, b"/" + rest[end:].removeprefix(b"/")


def aim(request: h11.Request, fixed: Destination | None, base_urls: Mapping[str, str]) -> tuple[Destination, bytes]:
    """Where a request goes, and its target in origin form. `fixed` is the host that its connection is to."""
    if request.target.startswith(b"/"):
        destination, target = fixed, request.target
    else:
        destination, target = split_url(request.target)
        if fixed:
            _require_same(fixed, destination)
            destination = fixed
    if destination is None or is_proxy(destination):
        return _route(target, base_urls)
    return destination, target


def check_host(request: h11.Request, destination: Destination) -> None:
    for value in values(request, b"host"):
        named = Destination.parse(value, destination.port)
        if not is_proxy(named):
            _require_same(destination, named)


def _require_same(destination: Destination, named: Destination) -> None:
    if not destination.is_host(named.host) or named.port != destination.port:
        raise Refusal(f"the request sent to it is for another host, {named}", "connect to the host that it is for")


def _route(target: bytes, base_urls: Mapping[str, str]) -> tuple[Destination, bytes]:
    for variable, url in base_urls.items():
        rest = target.removeprefix(f"{ROUTES}{variable}".encode())
        if rest != target and rest[:1] in b"/?":
            return split_url(url.encode() + rest)
    raise BadRequest("is addressed to the proxy itself")
