"""A command that runs in the background."""

from __future__ import annotations

import os
import threading

from kidglove.core import protocol
from kidglove.core.posix import signal
from kidglove.sandbox import validation
from kidglove.sandbox.capture import Capture
from kidglove.sandbox.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from kidglove.sandbox.local.job import Job
    from kidglove.sandbox.sink import Sink

_STREAMS = {protocol.STDOUT: "stdout", protocol.STDERR: "stderr"}
_READ_AHEAD = 1 << 20
# A command can pass a small output limit before the caller has got from `start` to `output`.
_READER_GRACE = 2.0


class Process:
    """Made by `Sandbox.start`. Safe to use from several threads.

    Output is collected in the background, so a server never stalls because nobody reads its log. While
    `output()` is being iterated, the command instead waits for the reader and the output limit does not apply.
    """

    def __init__(self, job: Job | Result, sandbox: object, sinks: dict[int, Sink]) -> None:
        self._sandbox = sandbox  # which would close if it were collected
        self._sinks = sinks
        self._broken: set[int] = set()
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._reader: int | None = None  # the thread that is inside `output()`
        self._awaited = False
        self._owner = os.getpid()
        self._pouring = threading.Lock()
        self._input_closed = self._was_refused = isinstance(job, Result)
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
            raise
        threading.Thread(target=self._collect, args=(first,), name="kidglove-process", daemon=True).start()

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
            if self._input_closed:
                raise BrokenPipeError("the command has ended, or its input was closed")
            self._job.write(content)

    def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        with self._writing:
            if not self._input_closed:
                self._input_closed = True
                self._job.end_input()

    def resize(self, rows: int, columns: int) -> None:
        validation.terminal_size(rows, columns)
        self._control("resize", rows=rows, columns=columns)

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        if not isinstance(number, int) or not 0 < number < signal.NSIG:
            raise ValueError("a signal is a number such as signal.SIGTERM")
        self._control("signal", signal=int(number))

    def kill(self) -> None:
        """End the command and every process that it started."""
        self._control("kill", limit=None)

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
        if os.getpid() == self._owner:  # A forked child leaves the block too.
            self.kill()

    def _control(self, op: str, **fields: object) -> bool:
        return not self._was_refused and self._job.control(op, **fields)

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

    def _take_output(self) -> tuple[str, bytes] | None:
        with self._changed:
            piece = self._unread.take()
            self._set_pace(by_reader=True)
            return piece and (_STREAMS[piece[0]], piece[1])

    def _pour(self, output: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Write what has a sink, and return the rest."""
        for kind, data in output:
            try:
                if kind in self._sinks and kind not in self._broken:
                    self._sinks[kind].write(data)
            except BrokenPipeError:
                self._broken.add(kind)
                self._control("stop_forwarding", stream=kind)
            except OSError as error:
                raise OSError(error.errno, f"cannot write the command's {_STREAMS[kind]}: {error.strerror}") from None
        # Standard error is always read, since denials are found in it.
        if protocol.STDOUT in self._sinks.keys() - self._broken:
            self._job.splice(self._sinks[protocol.STDOUT])
        return [piece for piece in output if piece[0] not in self._sinks]

    def _keep(self, output: list[tuple[int, bytes]]) -> bool:
        """True the first time that the output limit is passed."""
        with self._changed:
            if not self._unread.cut_short and not self._unread.has_room_for(output):
                self._changed.wait_for(lambda: self._reader is not None or self._awaited, _READER_GRACE)
            is_too_much = self._unread.add(output, unlimited=self._reader is not None)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._reader is None or self._unread.size < _READ_AHEAD)
            return is_too_much

    def _collect(self, output: list[tuple[int, bytes]]) -> None:
        job = self._job
        outcome: Result | Exception
        try:
            while True:
                with self._pouring:
                    kept = self._pour(output)
                if kept and self._keep(kept):
                    job.kill("output")
                if job.ending:
                    break
                output = job.receive()
            outcome = job.result(b"", b"", cut_short=self._unread.cut_short)
        except Exception as error:
            job.finish(others_alive=True)
            outcome = error
        job.hang_up()
        with self._writing:
            self._input_closed = True
            job.close()
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()
