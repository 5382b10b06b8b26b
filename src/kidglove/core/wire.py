"""Records, messages and descriptors over local sockets. docs/core.md describes the format."""

from __future__ import annotations

import os
from functools import lru_cache

from kidglove.core.posix import IS_LINUX, NO_SIGNAL, socket

_INT = 4
_MOST_DIGITS = 9
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


def record(*fields: bytes | str | int) -> bytes:
    raw = [each if type(each) is bytes else os.fsencode(each) if type(each) is str else b"%d" % each for each in fields]  # type: ignore[str-format]
    return b"".join([b"%d:%b\0" % (len(each), each) for each in raw]) + b"\n"


# Most of a plan is the same from one sandbox to the next. A request may hold a secret, and so is never kept.
operation = lru_cache(1024)(record)


def records(data: bytes) -> list[list[bytes]]:
    """Raises ValueError if they are malformed."""
    found: list[list[bytes]] = [[]]
    at = 0
    while at < len(data):
        if data[at] == ord("\n"):
            found.append([])
            at += 1
            continue
        colon = data.index(b":", at, at + _MOST_DIGITS + 1)
        end = colon + 1 + int(data[at:colon])
        if not data[at:colon].isdigit() or data[end : end + 1] != b"\0":
            raise ValueError("a malformed field")
        found[-1].append(data[colon + 1 : end])
        at = end + 1
    if found.pop():
        raise ValueError("a record without an end")
    return found


def pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    if kind == socket.SOCK_SEQPACKET and not IS_LINUX:
        kind = socket.SOCK_STREAM  # macOS lacks the other. This does for single bytes, and for one message at a time.
    ends = socket.socketpair(socket.AF_UNIX, kind)
    if socket.getdefaulttimeout() is not None:  # the application's
        for end in ends:
            end.settimeout(None)
    return ends


def send(channel: socket.socket, message: bytes, *descriptors: int) -> None:
    whole = len(message).to_bytes(_INT, "little") + message
    sent = channel.sendmsg([whole], _attached(descriptors), NO_SIGNAL)
    if sent < len(whole):
        channel.sendall(whole[sent:], NO_SIGNAL)


def receive(channel: socket.socket) -> bytes:
    """Raises EOFError once the other end has gone."""
    return receive_with(channel, 0)[0]


def receive_with(channel: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """A message and its descriptors: fewer than were sent, if this process has no room for them."""
    size, descriptors = _receive(channel, _INT, most)
    return _exactly(channel, int.from_bytes(size + _exactly(channel, _INT - len(size)), "little")), descriptors


def send_descriptors(channel: socket.socket, *descriptors: int) -> None:
    channel.sendmsg([b"."], _attached(descriptors), NO_SIGNAL)


def receive_descriptors(channel: socket.socket, most: int) -> list[int]:
    """Fewer than were sent if this process has no room for them. Raises EOFError once the sender has gone."""
    return _receive(channel, 1, most)[1]


def _attached(descriptors: tuple[int, ...]) -> list[tuple[int, int, bytes]]:
    packed = b"".join([descriptor.to_bytes(_INT, "little") for descriptor in descriptors])
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if packed else []


def _receive(channel: socket.socket, size: int, most: int) -> tuple[bytes, list[int]]:
    try:
        data, extras, _, _ = channel.recvmsg(size, socket.CMSG_LEN(most * _INT), _CLOSE_ON_EXEC)
    except ConnectionError:
        raise EOFError from None
    if not data:
        raise EOFError
    return data, [descriptor for _, _, packed in extras for descriptor in memoryview(packed).cast("i")]


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            piece = channel.recv(size - len(data))
        except ConnectionError:
            piece = b""
        if not piece:
            raise EOFError
        data += piece
    return data
