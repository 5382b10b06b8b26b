"""The mux of the real program, as the shim. The test is its peer, and its connections stay in a network of its own."""

import os
import select
import socket
import struct
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import eventually

from kidglove.core import operations, wire
from kidglove.core.linux import numbers
from kidglove.core.monitor import Monitor, PlanError
from kidglove.core.wire import record

DATA, CREDIT, HALF_CLOSE, CLOSE, OPEN_REQUEST, DIAL, START, READY, LISTEN, DATAGRAM, PAUSE, PAUSED, GO_ON = range(1, 14)
HEADER = struct.Struct("<BII")
WINDOW = 1 << 18
PORT = 8000
TIMEOUT = 60
MALFORMED, CLOSED = "starting: it sent a malformed frame", "starting: it closed its pipes"


class Peer:
    def __init__(self, stack):
        self.stack = stack
        self.monitor = Monitor.start()
        stack.callback(self.monitor.close)
        network = operations.unshare_as_self(numbers.NEW_NETWORK, os.geteuid(), os.getegid(), as_root=True)
        network += operations.LOOPBACK_UP + record("listen", "server", 0, "127.0.0.1", PORT) + record("give", "server")
        self.server = self.own(socket.socket(fileno=self.monitor.run(network, returned=1)[0]))
        self.requests, its_requests = map(self.own, socket.socketpair(type=socket.SOCK_SEQPACKET))
        (its_input, to_shim), (from_shim, its_output) = os.pipe(), os.pipe()
        self.to_shim = stack.enter_context(open(to_shim, "wb", buffering=0))  # noqa: SIM115
        self.from_shim = stack.enter_context(open(from_shim, "rb", buffering=0))  # noqa: SIM115
        self.send(READY, 0)
        plan = b"".join(record("take", name) for name in ("requests", "from init", "to init"))
        plan += record("shim", "requests", b"init's plan", TIMEOUT, 0, "from init", "to init")
        self.monitor.run(plan, [its_requests.fileno(), its_input, its_output])
        its_requests.close(), os.close(its_input), os.close(its_output)
        assert self.receive() == (START, 0, b"init's plan")

    def own(self, end):
        end.settimeout(TIMEOUT)
        return self.stack.enter_context(end)

    def send(self, kind, number, payload=b""):
        with suppress(BrokenPipeError):  # `reason` tells why.
            self.to_shim.write(HEADER.pack(kind, number, len(payload)) + payload)

    def _read(self, size):
        data = b""
        while len(data) < size:
            assert select.select([self.from_shim], [], [], TIMEOUT)[0], "the shim said nothing"
            data += self.from_shim.read(size - len(data)) or pytest.fail(self.reason())
        return data

    def receive(self):
        kind, number, size = HEADER.unpack(self._read(HEADER.size))
        return kind, number, self._read(size)

    def receive_data(self, number, size):
        data = b""
        while len(data) < size:
            kind, stream, payload = self.receive()
            assert (kind, stream) == (DATA, number)
            data += payload
        return data

    def open_request(self):
        """The client's end of a new stream, and that stream's number."""
        ours, theirs = socket.socketpair()
        with theirs:
            wire.send_descriptors(self.requests, theirs.fileno())
        kind, number, _ = self.receive()
        assert kind == OPEN_REQUEST
        return self.own(ours), number

    def dial(self, number):
        self.send(DIAL, number, record("127.0.0.1", PORT))
        return self.own(self.server.accept()[0])

    def stall(self, client, number):
        """Sends until the shim's credit is used up and the socket is full. Returns what is yet to arrive."""
        content = os.urandom(8 * WINDOW)
        client.sendall(content[:WINDOW])
        assert self.receive_data(number, WINDOW) == content[:WINDOW]
        sent = client.send(content[WINDOW:])
        assert sent < 7 * WINDOW
        return content[WINDOW:][:sent]

    def assert_another_stream_works(self):
        """Its frames are the next ones, so the shim has sent nothing else meanwhile."""
        client, number = self.open_request()
        client.send(b"ping")
        assert self.receive() == (DATA, number, b"ping")
        self.send(DATA, number, b"pong")
        assert client.recv(9) == b"pong"

    def reason(self):
        return PlanError(self.requests.recv(1 << 16)[4:]).reason

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.monitor.pid}/fd"))


@contextmanager
def started():
    with ExitStack() as stack:
        yield Peer(stack)


@pytest.fixture
def peer():
    with started() as made:
        yield made


def until_the_end(end):
    return b"".join(iter(lambda: end.recv(1 << 20), b""))


def test_a_stream_that_the_peer_does_not_read_holds_up_no_other_and_loses_nothing(peer):
    client, number = peer.open_request()
    rest = peer.stall(client, number)
    peer.assert_another_stream_works()
    for at in range(0, len(rest), WINDOW):
        peer.send(CREDIT, number, struct.pack("<I", WINDOW))
        assert peer.receive_data(number, len(rest[at:][:WINDOW])) == rest[at:][:WINDOW]


def test_a_stream_that_the_client_does_not_read_holds_up_no_other_and_loses_nothing(peer):
    client, number = peer.open_request()
    other, other_number = peer.open_request()
    sent, credit = b"", WINDOW
    while credit:
        sent += (piece := os.urandom(credit))
        peer.send(DATA, number, piece)
        peer.send(DATA, other_number, b"ping")
        assert other.recv(9) == b"ping"
        other.send(b"pong")
        credit = 0
        while (frame := peer.receive()) != (DATA, other_number, b"pong"):
            assert frame[:2] == (CREDIT, number)
            credit += int.from_bytes(frame[2], "little")
        assert len(sent) < 64 * WINDOW, "credit is given for bytes that nobody has read"
    peer.send(CLOSE, number)
    assert until_the_end(client) == sent


def test_an_answer_can_follow_the_end_of_a_question(peer):
    before = peer.descriptors()
    server = peer.dial(1)
    peer.send(DATA, 1, b"question")
    peer.send(HALF_CLOSE, 1)
    assert until_the_end(server) == b"question"
    server.send(b"answer")
    server.close()
    assert [peer.receive() for _ in range(3)] == [(DATA, 1, b"answer"), (HALF_CLOSE, 1, b""), (CLOSE, 1, b"")]
    eventually(lambda: peer.descriptors() == before)


def test_hanging_up_a_request_overtakes_its_unread_input(peer):
    client, number = peer.open_request()
    assert peer.stall(client, number)
    client.close()
    assert peer.receive() == (CLOSE, number, b"!")


def test_a_cancelled_stream_ends_though_nobody_has_read_it(peer):
    client, number = peer.open_request()
    peer.send(DATA, number, bytes(WINDOW))
    peer.send(CLOSE, number, b"!")
    waiting = select.poll()
    waiting.register(client, select.POLLHUP)
    assert waiting.poll(1000 * TIMEOUT)
    with pytest.raises(BrokenPipeError):
        client.send(b"x")


@pytest.mark.parametrize("target", [record("127.0.0.1", PORT + 1), record("localhost", PORT), record("::1"), b"?"])
def test_a_connection_that_cannot_be_made_is_closed(peer, target):
    peer.send(DIAL, 1, target)
    assert peer.receive() == (CLOSE, 1, b"")
    peer.assert_another_stream_works()


def test_a_peer_that_ignores_its_credit_is_cut_off(peer):
    _, number = peer.open_request()
    for _ in range(64):
        peer.send(DATA, number, bytes(WINDOW))
    assert peer.reason() == MALFORMED


@pytest.mark.parametrize(
    "frame",
    [
        *((kind, 3) for kind in (0, OPEN_REQUEST, START, LISTEN, PAUSE, GO_ON, 255)),
        (DIAL, 1, record("127.0.0.1", PORT)),  # a number that is in use
        (DIAL, 2, record("127.0.0.1", PORT)),  # one of the shim's own
        (CREDIT, 1, struct.pack("<I", 1)),  # more than it has used
        (DATA, 9, bytes((1 << 20) + 1)),
    ],
    ids=lambda frame: f"{frame[0]}-{frame[1]}",
)
def test_a_frame_that_init_may_not_send_ends_the_shim(peer, frame):
    peer.dial(1)
    peer.send(*frame)
    assert peer.reason() == MALFORMED


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 3), st.binary(max_size=9))), st.binary(max_size=20))
def test_nonsense_is_a_protocol_error_or_nothing(frames, tail):
    with started() as peer:
        peer.open_request()
        for frame in frames:
            peer.send(*frame)
        with suppress(BrokenPipeError):
            peer.to_shim.write(tail)
        peer.to_shim.close()
        assert peer.reason() in (MALFORMED, CLOSED)


@pytest.mark.parametrize("ending", [HALF_CLOSE, CLOSE])
def test_an_end_that_arrives_during_a_save_is_passed_on_afterwards(peer, ending):
    server = peer.dial(1)
    answers, theirs = map(peer.own, socket.socketpair())
    wire.send_descriptors(peer.requests, theirs.fileno(), theirs.fileno())
    assert peer.receive() == (PAUSE, 0, b"")
    peer.send(ending, 1)
    peer.send(PAUSED, 0)
    assert peer.receive() == (GO_ON, 0, b"")
    peer.send(READY, 0)
    assert wire.receive(answers) == record(0, "")
    assert until_the_end(server) == b""
