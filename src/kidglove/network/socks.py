"""The server's side of SOCKS5 (RFC 1928), without I/O. A parser returns None while it needs more bytes."""

from __future__ import annotations

import socket

from kidglove.record import Record

NO_AUTH = b"\x05\x00"
NO_METHOD = b"\x05\xff"

SUCCEEDED = 0
NOT_ALLOWED = 2
UNREACHABLE = 4
NOT_SUPPORTED = 7

_CONNECT = 1
_IPV4, _DOMAIN, _IPV6 = 1, 3, 4


class Request(Record):
    """`host` is what the client sent, unchecked: names are judged in one place, for every protocol."""

    is_connect: bool
    host: str
    port: int


def parse_greeting(data: bytes) -> tuple[bool, int] | None:
    """Whether the client offers to go without authentication, and how many bytes it took to say so."""
    _check_version(data)
    if len(data) < 2 or len(data) < (end := 2 + data[1]):
        return None
    return 0 in data[2:end], end


def parse_request(data: bytes) -> tuple[Request, int] | None:
    """The request, and how many bytes it took."""
    _check_version(data)
    if len(data) < 5:
        return None
    _, command, reserved, kind, length = data[:5]
    spans = {_IPV4: (4, 8), _IPV6: (4, 20), _DOMAIN: (5, 5 + length)}
    if reserved or kind not in spans:
        raise ValueError("malformed SOCKS5 request")
    start, end = spans[kind]
    if len(data) < end + 2:
        return None
    if kind == _DOMAIN:
        host = data[start:end].decode("latin-1")
    else:
        host = socket.inet_ntop(socket.AF_INET if kind == _IPV4 else socket.AF_INET6, data[start:end])
    return Request(command == _CONNECT, host, int.from_bytes(data[end : end + 2])), end + 2


def reply(code: int) -> bytes:
    # The bound address is always 0.0.0.0:0, since the real one would describe the host's network.
    return bytes([5, code, 0, _IPV4]) + bytes(6)


def _check_version(data: bytes) -> None:
    if data and data[0] != 5:
        raise ValueError("not SOCKS5")
