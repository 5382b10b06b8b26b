"""What an owner and a bridge read from a guest that may have been taken over."""

import socket
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

from kidglove.guest import mux

from kidglove.core import protocol
from kidglove.core.protocol import ProtocolError
from kidglove.sandbox.local.exchange import Lost, error_from
from kidglove.sandbox.local.streams import EntryReader

_DATA = (protocol.INPUT, protocol.STDOUT, protocol.STDERR)

# The first byte of each input says in what pieces the rest arrives.
FRAME_SEEDS = [
    b"\2"
    + protocol.frame(protocol.STARTED)
    + protocol.frame(protocol.STDOUT, b"out")
    + protocol.exited(1, "pids", True),
    b"\0" + protocol.frame(protocol.STDERR, b"error") + protocol.failed(OSError(2, "")) + protocol.usage(1, 2),
]
ENTRY_SEEDS = [
    b"\3" + b"\0".join([b"write", b"/a", b"33188", b"0", b"5", b"17" * 9, b"me", b"us", b"", b"k=v\n", b""]) * 2
]


def _pieces(data: bytes) -> list[bytes]:
    size = data[0] + 1 if data else 1
    return [data[at : at + size] for at in range(1, len(data), size)]


def _decode(pieces: list[bytes]) -> list[tuple[int, int | bytes]] | None:
    """Output is listed byte by byte, since it may come in any pieces."""
    decoder = protocol.Decoder()
    try:
        frames = [frame for piece in pieces for frame in decoder.feed(piece)]
    except ProtocolError:
        return None
    return [(kind, part) for kind, payload in frames for part in (payload if kind in _DATA else [payload])]


def _decode_plainly(stream: bytes) -> list[tuple[int, int | bytes]] | None:
    found = []
    while len(stream) >= protocol.HEADER_SIZE:
        kind, length = stream[0], int.from_bytes(stream[1:5], "little")
        if not protocol.REQUEST <= kind <= protocol.FAILED or length > (protocol.MAX_PAYLOAD if kind in _DATA else 16):
            return None
        payload, stream = stream[5 : 5 + length], stream[5 + length :]
        found += [(kind, part) for part in (payload if kind in _DATA else [payload] * (len(payload) == length))]
    return found


def check_frames(data: bytes) -> None:
    """However it is cut up, a stream means what the format says."""
    frames = _decode(_pieces(data))
    assert frames == _decode_plainly(data[1:])
    for kind, payload in frames or ():
        with suppress(ProtocolError):
            if kind == protocol.EXITED:
                assert protocol.exited(*protocol.parse_exited(payload))[5:7] == payload[:2]
            elif kind == protocol.DONE:
                assert protocol.usage(*protocol.parse_usage(payload))[5:] == payload
            elif kind == protocol.FAILED:
                assert protocol.failed(error_from(payload, "path"))[5:] == payload


def _entries(pieces: list[bytes]) -> list | None:
    reader = EntryReader()
    with suppress(Lost):
        return [entry for piece in pieces for entry in reader.feed(piece)]
    return None


def check_entries(data: bytes) -> None:
    """However it is cut up, a listing is the same, and each entry can be shown."""
    entries = _entries(_pieces(data))
    assert entries == _entries([data[1:]])
    for entry in entries or ():
        assert 1970 <= datetime.fromtimestamp(entry.modified, UTC).year <= 9999
        assert b"\0" not in f"{entry.path}{entry.link}{entry.owner}{entry.group}".encode()


def _mux_frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return bytes([kind]) + number.to_bytes(4, "little") + len(payload).to_bytes(4, "little") + payload


MUX_SEEDS = [
    b"\7" + _mux_frame(mux.DATA, 0, b"first") + _mux_frame(mux.DATA, 2, b"second") + _mux_frame(mux.HALF_CLOSE, 0),
    b"\x40" + _mux_frame(mux.DIAL, 1) + _mux_frame(mux.DATA, 1, b"in") + _mux_frame(mux.CLOSE, 1, b"!"),
    b"\xff" + _mux_frame(mux.CREDIT, 2, bytes(4)) + _mux_frame(mux.CLOSE, 2) + _mux_frame(mux.DATA, 2, b"late"),
]


def _meant_for(stream: bytes, wanted: int) -> bytes:
    meant = b""
    while len(stream) >= 9 and len(stream) >= (end := 9 + int.from_bytes(stream[5:9], "little")):
        if int.from_bytes(stream[1:5], "little") == wanted:
            if stream[0] in (mux.HALF_CLOSE, mux.CLOSE):
                break
            meant += stream[9:end] * (stream[0] == mux.DATA)
        stream = stream[end:]
    return meant


def check_mux(data: bytes) -> None:
    """Each of the bridge's streams gets its own bytes, in order, and none after its end or from another stream."""
    with ExitStack() as stack:

        def pair() -> list[socket.socket]:
            return [stack.enter_context(end) for end in socket.socketpair()]

        def hear(kind: int, number: int, _payload: bytes) -> None:
            if kind == mux.DIAL:
                bridge.accept(pair()[0] if number < 8 else None, number)

        line, peer = pair()
        bridge = mux.Mux(line.fileno(), line.fileno(), hear, first=0)
        readers = {}
        for number in (0, 2):
            readers[number], end = pair()
            bridge.open(end, mux.REQUEST)
        is_refused = False
        try:
            for piece in _pieces(data[:2000])[:100]:  # little enough for the sockets' buffers
                peer.sendall(piece)
                bridge.turn(0)
        except ProtocolError:
            is_refused = True
        bridge.forget_streams()
        for number, reader in readers.items():
            got = b"".join(iter(lambda reader=reader: reader.recv(1 << 16), b""))
            meant = _meant_for(b"".join(_pieces(data[:2000])[:100]), number)
            assert meant.startswith(got) if is_refused else got == meant
