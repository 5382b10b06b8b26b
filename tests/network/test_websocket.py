from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from kidglove.network.scrub import FrameScrubber

REPLACEMENTS = {b"secret": b"placeholder"}
FRAGMENTS = st.lists(st.sampled_from([b"", b"sec", b"ret", b"secret", b"s", b"x" * 130]), min_size=1, max_size=6)


def wire(opcode, payload, final=True):
    return Frame(opcode, payload, final).serialize(mask=False)


def received(data):
    client = Protocol(Side.CLIENT, max_size=None)
    client.receive_data(data)
    assert client.parser_exc is None
    return client.events_received()


@given(st.lists(FRAGMENTS, max_size=4), st.integers(1, 300))
def test_messages_are_scrubbed_across_fragments_and_chunks(messages, step):
    data = b"".join(
        wire(Opcode.PING, b"secret") + wire(Opcode.CONT if index else Opcode.TEXT, part, index == len(parts) - 1)
        for parts in messages
        for index, part in enumerate(parts)
    )
    scrubber = FrameScrubber(REPLACEMENTS)
    found, pings, current = [], [], b""
    for frame in received(b"".join(scrubber.feed(data[at : at + step]) for at in range(0, len(data), step))):
        if frame.opcode is Opcode.PING:
            pings.append(frame.data)
            continue
        current += frame.data
        if frame.fin:
            found.append(current)
            current = b""
    assert found == [b"".join(parts).replace(b"secret", b"placeholder") for parts in messages]
    assert pings == [b"placeholder"] * sum(map(len, messages))


@pytest.mark.parametrize("size", [0, 125, 126, 65535, 65536])
def test_a_whole_message_stays_one_frame(size):
    data = wire(Opcode.BINARY, b"s" * size)
    assert FrameScrubber(REPLACEMENTS).feed(data) == data


def test_a_huge_frame_is_streamed():
    data = b"\x82\x7f" + (1 << 40).to_bytes(8) + b"start"
    assert FrameScrubber(REPLACEMENTS).feed(data) == wire(Opcode.BINARY, b"start", False)


def test_a_close_frame_that_grows_stays_valid():
    (frame,) = received(FrameScrubber(REPLACEMENTS).feed(wire(Opcode.CLOSE, b"\3\xe8secret " + "é".encode() * 58)))
    assert frame.data == b"\3\xe8placeholder " + "é".encode() * 55


@pytest.mark.parametrize(
    "data",
    [b"\x81\x80", b"\xc1\0", b"\x83\0", b"\x80\0", b"\1\0\1\0", b"\x09\0", b"\x89\x7e", b"\x82\x7f" + b"\xff" * 8],
)
def test_malformed_frames(data):
    with pytest.raises(ValueError):
        FrameScrubber(REPLACEMENTS).feed(data)


@given(st.lists(st.binary()))
def test_arbitrary_bytes_raise_only_value_error(chunks):
    scrubber = FrameScrubber(REPLACEMENTS)
    with suppress(ValueError):
        for chunk in chunks:
            scrubber.feed(chunk)
