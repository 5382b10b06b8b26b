"""Listening on an address that this network namespace may not have."""

import _socket

from kidglove.core.linux.routes import family_of

_IP_FREEBIND = 15
_BACKLOG = 1024


def listen(address: str, port: int, *, datagrams: bool = False, needs_freebind: bool = True) -> _socket.socket:
    made = _socket.socket(family_of(address), _socket.SOCK_DGRAM if datagrams else _socket.SOCK_STREAM)
    try:
        if made.family == _socket.AF_INET6:
            made.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
        try:
            made.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
        except OSError:
            if needs_freebind:
                raise
        made.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEPORT, 1)  # beside a listener of ours on every address
        made.bind((address.encode(), port))  # as bytes, or a codec would be imported
        if not datagrams:
            made.listen(_BACKLOG)
    except OSError:
        made.close()
        raise
    return made
