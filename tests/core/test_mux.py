import os
import socket
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.core.protocol import ProtocolError
from kidglove.guest import mux


class Pair:
    """Two ends in one thread. `open` gives a stream's two outer sockets."""

    def __init__(self, stack):
        self.stack = stack
        self.ends = [stack.enter_context(each) for each in socket.socketpair()]
        self.near = mux.Mux(self.ends[0].fileno(), self.ends[0].fileno(), lambda *_: None, first=0)
        self.far = mux.Mux(self.ends[1].fileno(), self.ends[1].fileno(), self._accept, first=1)
        for each in (self.near, self.far):
            stack.callback(each.forget_streams)

    def _accept(self, _kind, number, _payload):
        inner, self._accepted = socket.socketpair()
        self.far.accept(inner, number)

    def open(self, kind=mux.DIAL):
        inner, outer = socket.socketpair()
        self.near.open(inner, kind)
        self.turn()
        for each in (outer, self._accepted):
            self.stack.enter_context(each).setblocking(False)
        return outer, self._accepted

    def turn(self, times=3):
        for _ in range(times):
            self.near.turn(0)
            self.far.turn(0)

    def fill(self, sender):
        sent = 0
        with suppress(BlockingIOError):
            while True:
                sent += sender.send(bytes(1 << 16))
                self.turn()
        return sent

    def drain(self, receiver):
        received = b""
        for _ in range(1000):
            self.turn()
            with suppress(BlockingIOError):
                if not (data := receiver.recv(1 << 20)):
                    return received
                received += data
        pytest.fail("the stream never ended")


@pytest.fixture
def pair():
    with ExitStack() as stack:
        yield Pair(stack)


def test_a_stream_that_nobody_reads_holds_up_no_other_and_loses_nothing(pair):
    stuck, stuck_end = pair.open()
    sent = pair.fill(stuck)
    assert sent < 8 * mux.WINDOW
    other, other_end = pair.open()
    other.send(b"ping")
    pair.turn()
    assert other_end.recv(9) == b"ping"
    stuck.close()
    assert len(pair.drain(stuck_end)) == sent


def test_an_answer_can_follow_the_end_of_a_question(pair):
    client, server = pair.open()
    client.send(b"question")
    client.shutdown(socket.SHUT_WR)
    assert pair.drain(server) == b"question"
    server.send(b"answer")
    server.close()
    assert pair.drain(client) == b"answer"
    assert not pair.near._streams and not pair.far._streams


def test_hanging_up_a_request_overtakes_its_unread_input(pair):
    owner, guest = pair.open(mux.REQUEST)
    pair.fill(owner)
    owner.close()
    pair.turn()
    with pytest.raises(BrokenPipeError):
        guest.send(b"x")


def test_a_peer_that_ignores_its_credit_is_cut_off(pair):
    pair.open()
    with pytest.raises(ProtocolError, match="credit"):
        for _ in range(64):
            pair.far.send(mux.DATA, 0, bytes(1 << 16))
            pair.turn()


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 3), st.binary(max_size=9))), st.binary(max_size=20))
def test_nonsense_is_a_protocol_error_or_nothing(frames, tail):
    with ExitStack() as stack:
        pair = Pair(stack)
        pair.open()
        for frame in frames:
            pair.far.send(*frame)
        pair.far._flush()
        os.write(pair.ends[1].fileno(), tail)
        with suppress(ProtocolError):
            pair.near.turn(0)
        assert all(len(each.unwritten) <= mux.WINDOW for each in pair.near._streams.values())
