"""The desktop's own programs in the sandbox, and connections to their sockets."""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.integrations.desktop.needs import PACKAGES, SEARCH_PATH
from kidglove.sandbox import validation
from kidglove.sandbox.local.exchange import input_frames
from kidglove.sandbox.local.job import Job
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.process import Process
from kidglove.text import printable

DISPLAY = ":1"
TIMEOUT = 60.0
_NOT_FOUND = 127
_LAST_WORDS = 400
_READ_SIZE = 1 << 18


class Program:
    """Its command line is kidglove's, so it is not judged, timed or logged. It is confined like any command."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
    ) -> None:
        self.name = name
        self._said = b""
        self._spoke = threading.Event()
        # With no home, it reads no settings that the agent has left there.
        variables = {"DISPLAY": DISPLAY, "PATH": SEARCH_PATH, "HOME": "/nonexistent", "LANG": "C.UTF-8", **(env or {})}
        with runtime.takeover:
            self._context = runtime._contexts[0]
            job = Job(
                runtime,
                self._context,
                validation.argv(argv),
                cwd=runtime.workspace,
                env=variables,
                interactive=True,
                resident=True,
            )
        self.number = job.number
        self._process = Process(job, None, {})
        threading.Thread(target=self._drain, name="kidglove-desktop", daemon=True).start()
        with suppress(BrokenPipeError):
            self._process.write(stdin)
        self._process.close_stdin()

    @property
    def is_running(self) -> bool:
        return not self._context.ended and self._process.poll() is None

    def await_output(self) -> None:
        """The display server and the window manager each print a line once they are ready."""
        if not self._spoke.wait(TIMEOUT) or not self.is_running:
            raise self.failure()

    def failure(self) -> SandboxError:
        """Ends it, and says why it did not start."""
        self.kill()
        if self._context.ended:
            return SandboxError(self._context.ended)
        if self._process.wait(TIMEOUT).exit_code == _NOT_FOUND:
            absent = next((name for name in PACKAGES if f"{name}: ".encode() in self._said), self.name)
            return SandboxError(f"{absent} is not in the sandbox: apt-get install {PACKAGES[absent]}")
        said = " ".join(self._said.decode(errors="replace").split())
        return SandboxError(f"{self.name} did not start: {printable(said) or 'it gave no reason'}")

    def kill(self) -> None:
        self._process.kill()

    def _drain(self) -> None:
        with suppress(SandboxError, OSError):
            for stream, data in self._process.output():
                if stream == "stdout":
                    self._spoke.set()
                else:
                    self._said = (self._said + data)[-_LAST_WORDS:]
        self._spoke.set()


class Tunnel:
    """A connection to a Unix socket inside, carried by the guest. One thread may send while another receives."""

    def __init__(self, runtime: Runtime, address: str) -> None:
        with runtime.takeover:
            account = runtime.account(None)
            request = {"action": "dial", "address": address.encode(), "account": account.ids if account else None}
            self._stream = socket.socket(fileno=runtime._contexts[0].open(op="entries", **request).detach())
        self._stream.settimeout(TIMEOUT)
        self._decoder = protocol.Decoder()
        self._has_started = False
        self._received: list[bytes] = []
        try:
            deadline = time.monotonic() + TIMEOUT
            while not self._has_started:
                if time.monotonic() > deadline:
                    raise TimeoutError
                self._listen(TIMEOUT)
        except BaseException:
            self.close()
            raise

    def send(self, data: bytes) -> None:
        for frame in input_frames(data):
            self._stream.sendall(frame, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> bytes:
        """Empty if nothing came in time. OSError once the connection has gone."""
        if not self._received:
            self._listen(seconds)
        data, self._received = b"".join(self._received), []
        return data

    def hang_up(self) -> None:
        """Wakes a thread that is receiving."""
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._stream.close()

    def _listen(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._stream, select.POLLIN)
        if not poller.poll(max(seconds, 0) * 1000):
            return
        data = self._stream.recv(_READ_SIZE)
        try:
            frames = self._decoder.feed(data)
        except protocol.ProtocolError as error:
            raise ConnectionError(str(error)) from None
        self._has_started |= any(kind == protocol.STARTED for kind, _ in frames)
        self._received += [payload for kind, payload in frames if kind == protocol.STDOUT and self._has_started]
        if not data:
            raise ConnectionError("the connection was closed")
