"""Following one command, wherever it runs: to its end, or in the background."""

from __future__ import annotations

import os
import select
import stat
import threading
from abc import ABC, abstractmethod
from collections import deque

from kidglove.core import protocol
from kidglove.core.posix import IS_LINUX, enlarge, signal
from kidglove.sandbox import validation
from kidglove.sandbox.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


_SMALL = 4096  # pieces of output are joined up to this size
_BULK = 1 << 16  # a write that would fill a pipe of the usual size
_STREAMS = {protocol.STDOUT: "stdout", protocol.STDERR: "stderr"}
_READ_AHEAD = 1 << 20
# A command can pass a small output limit before the caller has got from `start` to `output`.
_READER_GRACE = 2.0


class Job(ABC):
    """One command that has been started. One thread may receive while another writes, and any may control it."""

    number: int  # by which its sandbox knows it
    pid = 0  # inside, by the sandbox's own account
    output_limit: int
    has_ended = False

    @property
    @abstractmethod
    def sandbox_ended(self) -> str | None:
        """Why, if the sandbox has been closed, stopped or reset since the command began."""

    @abstractmethod
    def receive(self) -> list[tuple[int, bytes]]:
        """Wait for news, and return what of it is output."""

    @abstractmethod
    def write(self, content: bytes) -> None: ...

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def control(self, op: str, **fields: object) -> bool:
        """One of the control requests of `core.protocol`. False if it failed, or the sandbox has ended."""

    @abstractmethod
    def result(self, stdout: bytes, stderr: bytes, *, cut_short: bool) -> Result:
        """Call once it has ended."""

    @abstractmethod
    def abandon(self) -> None:
        """In place of `result`. It kills a command that is still running."""

    def splice(self, sink: Sink) -> None:  # noqa: B027
        """Move standard output that is under way to the sink without copying it, where that can be done."""

    def hang_up(self) -> None:  # noqa: B027
        """Wake a thread that is writing."""

    def close(self) -> None:  # noqa: B027
        """Call last, once no thread uses it."""


class Sink:
    """A descriptor of the caller's that a command's output is written to. It is never handed to the sandbox."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_pipe = IS_LINUX and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        self._enlarged = False

    def write(self, data: bytes) -> None:
        if len(data) >= _BULK:
            self._enlarge()
        unwritten = memoryview(data)
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except BlockingIOError:  # Node leaves shared pipes non-blocking.
                waiter = select.poll()
                waiter.register(self._descriptor, select.POLLOUT)
                waiter.poll()

    def splice(self, source: int, most: int) -> int:
        """Move bytes inside the kernel, without copying them. 0 means that they must be read and written."""
        if not self._is_pipe:
            return 0
        self._enlarge()
        try:
            return os.splice(source, self._descriptor, most)
        except OSError:
            return 0  # `write` will meet the same trouble, and deal with it.

    def _enlarge(self) -> None:
        if self._is_pipe and not self._enlarged:
            self._enlarged = True
            enlarge(self._descriptor)


class Capture:
    """Output that is kept for a result. The limit is on both streams together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.size = 0
        self.cut_short = False
        self.pieces: deque[tuple[int, bytes]] = deque()

    def add(self, output: list[tuple[int, bytes]], *, unlimited: bool = False) -> bool:
        """True the first time that the limit is passed."""
        if self.cut_short:
            return False
        for kind, data in output:
            kept = data if unlimited else data[: max(0, self._limit - self.size)]
            self.size += len(kept)
            self.cut_short |= len(kept) < len(data)
            # Held one by one, tiny writes would take many times their size.
            if self.pieces and self.pieces[-1][0] == kind and len(self.pieces[-1][1]) + len(kept) < _SMALL:
                kept = self.pieces.pop()[1] + kept
            if kept:
                self.pieces.append((kind, kept))
        return self.cut_short

    def has_room_for(self, output: list[tuple[int, bytes]]) -> bool:
        return self.size + sum(len(data) for _, data in output) <= self._limit

    def take(self) -> tuple[int, bytes] | None:
        if not self.pieces:
            return None
        self.size -= len(self.pieces[0][1])
        return self.pieces.popleft()

    def joined(self, kind: int) -> bytes:
        return b"".join([data for each, data in self.pieces if each == kind]) if self.pieces else b""


class Process:
    """Made by `Sandbox.start`. Safe to use from several threads.

    Output is collected in the background, so a server never stalls because nobody reads its log. While
    `output()` is being iterated, the command instead waits for the reader and the output limit does not apply.
    """

    def __init__(
        self,
        job: Job | Result,
        sandbox: object = None,
        sinks: dict[int, Sink] | None = None,
        *,
        pouring: threading.Lock | None = None,
        on_news: Callable[[], object] | None = None,
    ) -> None:
        """A Result in place of the job is a refusal. No sink is written while `pouring` is held.

        With `on_news`, the caller reads from the start, and is called when there is output or an ending.
        """
        self._sandbox = sandbox  # which would close if it were collected
        self._sinks = sinks or {}
        self._broken: set[int] = set()
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._on_news = on_news
        self._reader = 0 if on_news else None  # the thread that is inside `output()`
        self._awaited = False
        self._pid = os.getpid()
        self._pouring = pouring or threading.Lock()
        self._input_closed = False
        self._job: Job | None = None
        self._outcome: Result | Exception | None = None
        if isinstance(job, Result):
            self._outcome, self._unread = job, Capture(0)
            return
        self._job = job
        self._unread = Capture(job.output_limit)
        try:
            first = job.receive()
        except BaseException:
            job.abandon()
            job.close()
            raise
        threading.Thread(target=self._collect, args=(job, first), name="kidglove-process", daemon=True).start()

    @property
    def pid(self) -> int | None:
        """Its process id inside the sandbox. None if it was refused, or could not be started."""
        return (self._job.pid or None) if self._job else None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Yield ("stdout" or "stderr", data) as it comes, until the command ends. Each piece is given once."""
        self._set_pace(by_reader=True)
        try:
            while self._await_output():
                while piece := self._take_output():
                    yield piece
        finally:
            self._set_pace(by_reader=False)

    def write(self, data: bytes | str) -> None:
        """Send input, waiting while the command has no room for it. BrokenPipeError once it has ended."""
        content = validation.data(data)
        self._stop_own_reading()
        with self._writing:
            if self._input_closed or not self._job:
                raise BrokenPipeError("the command has ended, or its input was closed")
            self._job.write(content)

    def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        with self._writing:
            if self._job and not self._input_closed:
                self._input_closed = True
                self._job.end_input()

    def resize(self, rows: int, columns: int) -> None:
        validation.terminal_size(rows, columns)
        self._control_job("resize", rows=rows, columns=columns)

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        if not isinstance(number, int) or not 0 < number < signal.NSIG:
            raise ValueError("a signal is a number such as signal.SIGTERM")
        self._control_job("signal", signal=int(number))

    def kill(self) -> None:
        """End the command and every process that it started."""
        self._control_job("kill", limit=None)

    def poll(self) -> Result | None:
        """The result, or None while the command runs."""
        try:
            return self.wait(0)
        except TimeoutError:
            return None

    def wait(self, timeout: float | None = None) -> Result:
        """The result holds the output that `output()` has not given. On TimeoutError the command runs on."""
        if timeout != 0:
            self._stop_own_reading()
        with self._changed:
            self._awaited |= timeout != 0
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._outcome is not None, timeout):
                raise TimeoutError("the command is still running")
            assert self._outcome is not None
            if isinstance(self._outcome, Exception):
                raise self._outcome
            unread = self._unread
            return self._outcome._replace(
                stdout_bytes=unread.joined(protocol.STDOUT), stderr_bytes=unread.joined(protocol.STDERR)
            )

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A forked child leaves the block too.
            self.kill()

    def _control_job(self, op: str, **fields: object) -> bool:
        return self._job is not None and self._job.control(op, **fields)

    def _set_pace(self, *, by_reader: bool) -> None:
        with self._changed:
            self._reader = threading.get_ident() if by_reader else None
            self._changed.notify_all()

    def _stop_own_reading(self) -> None:
        """A reader that stops half-way, to wait or to write, would otherwise wait for itself."""
        if self._reader == threading.get_ident():
            self._set_pace(by_reader=False)

    def _await_output(self) -> bool:
        """False once there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread.pieces or self._outcome is not None)
            if not self._unread.pieces and isinstance(self._outcome, Exception):
                raise self._outcome
            return bool(self._unread.pieces)

    def _poll_ending(self) -> bool:
        """True once no more output will be added."""
        return self._outcome is not None

    def _take_output(self) -> tuple[str, bytes] | None:
        with self._changed:
            piece = self._unread.take()
            self._set_pace(by_reader=True)
            return piece and (_STREAMS[piece[0]], piece[1])

    def _pour(self, job: Job, output: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Write what has a sink, and return the rest."""
        for kind, data in output:
            try:
                if kind in self._sinks and kind not in self._broken:
                    self._sinks[kind].write(data)
            except BrokenPipeError:
                self._broken.add(kind)
                self._control_job("stop_forwarding", stream=kind)
            except OSError as error:
                raise OSError(error.errno, f"cannot write the command's {_STREAMS[kind]}: {error.strerror}") from None
        # Standard error is always read, since denials are found in it.
        if protocol.STDOUT in self._sinks.keys() - self._broken:
            job.splice(self._sinks[protocol.STDOUT])
        return [piece for piece in output if piece[0] not in self._sinks]

    def _keep(self, output: list[tuple[int, bytes]]) -> bool:
        """True the first time that the output limit is passed."""
        with self._changed:
            if not self._unread.cut_short and not self._unread.has_room_for(output):
                self._changed.wait_for(lambda: self._reader is not None or self._awaited, _READER_GRACE)
            is_too_much = self._unread.add(output, unlimited=self._reader is not None)
            self._tell_of_news()
            self._changed.wait_for(lambda: self._reader is None or self._unread.size < _READ_AHEAD)
            return is_too_much

    def _collect(self, job: Job, output: list[tuple[int, bytes]]) -> None:
        outcome: Result | Exception
        try:
            while True:
                with self._pouring:
                    kept = self._pour(job, output)
                if kept and self._keep(kept):
                    job.control("kill", limit="output")
                if job.has_ended:
                    break
                output = job.receive()
            outcome = job.result(b"", b"", cut_short=self._unread.cut_short)
        except Exception as error:
            job.abandon()
            outcome = error
        job.hang_up()
        with self._writing:
            self._input_closed = True
            job.close()
        with self._changed:
            self._outcome = outcome
            self._tell_of_news()

    def _tell_of_news(self) -> None:
        self._changed.notify_all()
        if self._on_news:
            self._on_news()


def sinks_for(stdout: int | None, stderr: int | None) -> dict[int, Sink]:
    given = {protocol.STDOUT: stdout, protocol.STDERR: stderr}
    return {kind: Sink(descriptor) for kind, descriptor in given.items() if descriptor is not None}


def run_to_end(job: Job) -> Result:
    capture = Capture(job.output_limit)
    try:
        try:
            while not job.has_ended:
                if capture.add(job.receive()):
                    job.control("kill", limit="output")
        except BaseException:
            job.abandon()
            raise
        return job.result(capture.joined(protocol.STDOUT), capture.joined(protocol.STDERR), cut_short=capture.cut_short)
    finally:
        job.close()
