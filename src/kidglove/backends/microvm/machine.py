"""What QEMU and Firecracker have in common: a process, its console, and the VM's channel for files and orders."""

from __future__ import annotations

import os
import select
import struct
import time

from kidglove.core.posix import signal, socket
from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# FUSE messages pass on the channel, and orders in their shape. core/c/vm.c is the other end.
REQUEST = struct.Struct("<2I2Q2I8x")  # length, opcode, id, node, user, group
REPLY = struct.Struct("<IiQ")  # length, error, the request's id
LARGEST_TRANSFER = 1 << 18
LARGEST_MESSAGE = LARGEST_TRANSFER + 4096
# /usr is mounted by itself, read-only, and its files are read without being opened: that spares most of a command's
# requests. Its requests' ids have this bit set.
UNOPENED = 1 << 63
# An order is a reply to request 0, with one of these for its error. Each is acknowledged.
PAUSE, RESUME = 101, 102
SEED_SIZE = 64
ACKNOWLEDGEMENT = REQUEST.pack(REQUEST.size, 0, 0, 0, 0, 0)
# The numbers of the VM's two virtio serial ports, or of the vsock ports that it connects to.
FILES_PORT, STREAM_PORT = 1, 2

TIMEOUT = 100
_NEVER = float("inf")
_LONGEST_COMPLAINT = 4000
_MOST_UNSENT = 16 << 20


class MachineError(Exception):
    """Its text may hold what the VM wrote."""


class Shape(Record):
    """A memory snapshot fits only a machine of the same shape."""

    program: str
    board: str  # "microvm", "pc" or "firecracker"
    accelerator: str  # "kvm" or "tcg"
    memory: int
    processors: int


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM)


class Machine:
    def __init__(self) -> None:
        self.serve: Callable[[bytes], bytes] = lambda _request: b""
        self._pid = 0
        self._console, self.its_console = socket_pair()
        self._channel: socket.socket | None = None
        self._received = bytearray()
        self._unsent = bytearray()
        self._unacknowledged = 0
        self._said = b""

    def spawn(self, argv: list[str], stream: tuple[int, int], passed: Sequence[int]) -> None:
        """It gets `stream` as its standard input and output, and of our descriptors only those `passed`."""
        console = self.its_console.fileno()
        copies = [*zip((*stream, console), range(3), strict=True), *((each, each) for each in passed)]
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for source, target in copies]
        try:
            self._pid = os.posix_spawn(argv[0], argv, {}, file_actions=actions)
        except OSError as error:
            raise MachineError(f"cannot run {argv[0]}: {error.strerror}") from None
        finally:
            self.its_console.close()

    def attach(self, channel: socket.socket) -> None:
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * LARGEST_MESSAGE)
        channel.setblocking(False)
        self._channel = channel

    def order(self, kind: int, payload: bytes = b"", timeout: float = TIMEOUT) -> None:
        """Return once the VM has carried it out."""
        self._unsent += REPLY.pack(REPLY.size + len(payload), kind, 0) + payload
        self._unacknowledged += 1
        self.await_acknowledgements(timeout)

    def await_boot(self, timeout: float = TIMEOUT) -> None:
        self._unacknowledged += 1
        self.await_acknowledgements(timeout)

    def await_acknowledgements(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._unacknowledged:
            self.attend({}, deadline)

    def resume(self, view: int = 0) -> None:
        """Copies of one snapshot would otherwise share their time of day and their random numbers.

        A VM that is yet to become a sandbox is told which of its two mounts of the view to use.
        """
        self.order(RESUME, struct.pack(f"<q{SEED_SIZE}sq", time.time_ns(), os.urandom(SEED_SIZE), view))

    def pause(self) -> None:
        # Replies that crossed the first order are behind it. After the second, nothing is under way.
        self.order(PAUSE)
        self.order(PAUSE)

    def attend(self, others: dict[int, int], deadline: float = _NEVER, longest: float = 3600.0) -> dict[int, int]:
        """Serve the VM for one turn, and return which of the `others` (descriptor: events) are ready."""
        poller = select.poll()
        for descriptor, events in (*others.items(), (self._console.fileno(), select.POLLIN)):
            poller.register(descriptor, events)
        if self._channel:
            self._send(self._channel)
            reading = select.POLLIN * (len(self._unsent) < _MOST_UNSENT)
            poller.register(self._channel.fileno(), reading | select.POLLOUT * bool(self._unsent))
        left = deadline - time.monotonic()
        if left < 0:
            raise self.failure("the VM did not answer in time")
        ready = dict(poller.poll(1000 * min(left, longest)))
        if ready.pop(self._console.fileno(), 0) and not self._listen():
            raise self.failure("the VM stopped")
        if self._channel:
            if ready.pop(self._channel.fileno(), 0) & ~select.POLLOUT:
                self._receive(self._channel)
            self._answer()
        return ready

    def _send(self, channel: socket.socket) -> None:
        try:
            if self._unsent:
                del self._unsent[: channel.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            raise self.failure("the VM stopped") from None

    def _receive(self, channel: socket.socket) -> None:
        try:
            data = channel.recv(LARGEST_MESSAGE)
        except OSError:
            data = b""
        if not data:
            raise self.failure("the VM stopped")
        self._received += data

    def _answer(self) -> None:
        received = self._received
        while len(received) >= REQUEST.size and len(self._unsent) < _MOST_UNSENT:
            size = int.from_bytes(received[:4], "little")
            if not REQUEST.size <= size <= LARGEST_MESSAGE:
                raise self.failure("the VM sent a malformed request")
            if len(received) < size:
                return
            request = bytes(received[:size])
            del received[:size]
            if request == ACKNOWLEDGEMENT:
                self._unacknowledged = max(0, self._unacknowledged - 1)
            else:
                self._unsent += self.serve(request)

    def _listen(self) -> bool:
        try:
            said = self._console.recv(1 << 16, socket.MSG_DONTWAIT)
        except OSError:
            return False
        self._said = (self._said + said)[-_LONGEST_COMPLAINT:]
        return bool(said)

    def failure(self, what: str) -> MachineError:
        self._listen()
        lines = [line.strip() for line in self._said.decode(errors="replace").splitlines() if line.strip()]
        telling = [line for line in lines if line.startswith(("kidglove:", "qemu")) or "Error" in line] or lines
        return MachineError(f"{what}: {telling[-1][:300]}" if telling else what)

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = 0
        for each in (self._console, self.its_console, self._channel):
            if each:
                each.close()
