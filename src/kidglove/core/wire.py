"""Messages and descriptors over the launcher's local sockets."""

from __future__ import annotations

from kidglove.core.posix import IS_LINUX, NO_SIGNAL, socket

# What a zygote can be asked.
LAUNCH = b"."  # with a keeper's sockets
LAUNCH_IN_SPARE = b"s"  # the same, where a spare keeper would do
LAUNCH_WITH_BRIDGE = b"b"  # the same, where a runtime runs the guest
MAKE_SPARE = b"m"
CLOSE = b"c"  # with one descriptor

_INT = 4
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


def pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    if kind == socket.SOCK_SEQPACKET and not IS_LINUX:
        kind = socket.SOCK_STREAM  # macOS lacks the other. This does for single bytes, and for one message at a time.
    ends = socket.socketpair(socket.AF_UNIX, kind)
    if socket.getdefaulttimeout() is not None:  # the application's
        for end in ends:
            end.settimeout(None)
    return ends


def send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(_INT, "little") + message, NO_SIGNAL)


def receive(channel: socket.socket) -> bytes:
    """Raises EOFError once the other end has gone."""
    return _exactly(channel, int.from_bytes(_exactly(channel, _INT), "little"))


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


def send_descriptors(channel: socket.socket, *descriptors: int, word: bytes = b".") -> None:
    """`word` is one byte."""
    packed = b"".join([descriptor.to_bytes(_INT, "little") for descriptor in descriptors])
    channel.sendmsg([word], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)], NO_SIGNAL)


def receive_descriptors(channel: socket.socket, most: int) -> list[int]:
    """Fewer than were sent if this process has no room for them. Raises EOFError once the sender has gone."""
    return receive_word(channel, most)[1]


def receive_word(channel: socket.socket, most: int) -> tuple[bytes, list[int]]:
    try:
        data, extras, _, _ = channel.recvmsg(1, socket.CMSG_LEN(most * _INT), _CLOSE_ON_EXEC)
    except ConnectionError:
        raise EOFError from None
    if not data:
        raise EOFError
    return data, [descriptor for _, _, packed in extras for descriptor in memoryview(packed).cast("i")]
