"""Running cells in turn: whether each may run, its time and its output, and a new kernel when the last has gone."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kidglove.errors import SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.interpreter.execution import Execution, ExecutionError, Output, failure, output_of
from kidglove.sandbox.interpreter.installation import Installation, install
from kidglove.sandbox.interpreter.kernel import Died, Kernel
from kidglove.sandbox.local.invocation import LocalInvocation
from kidglove.sandbox.process import Process
from kidglove.sandbox.results import Result
from kidglove.text import printable

LARGEST_CELL = 8 << 20
_GRACE = 3.0  # for a cell to heed an interruption
_TIME_TO_START = 120.0
_LAST_WORDS = 1000
_LONGEST_ERROR = 1 << 16
_REFUSED = 126
_LOST = "Its variables are lost, and the next cell starts a new kernel."
_RESTARTED = "kidglove: the last kernel had ended, so this is a new one, and earlier variables are lost\n"
_STANDS_FOR_CELLS = "# run_code: a lasting Python, which will run any code that it is sent"


class _Cell:
    """What has come of one cell so far. Past `room` bytes, output is dropped."""

    def __init__(self, room: int, on_output: Callable[[Output], object] | None) -> None:
        self.room, self.on_output = room, on_output
        self.has_started = self.is_done = False
        self.limit: str | None = None
        self.error: ExecutionError | None = None
        self._kept: list[Output] = []

    def add(self, output: Output, size: int = 0) -> None:
        if output.error:
            self.error = ExecutionError(*(each[:_LONGEST_ERROR] for each in output.error._asdict().values()))
        elif size > self.room:
            self.limit = self.limit or "output"
            if not output.result:
                self._kept += [output._replace(text=output.text[: self.room])] * bool(self.room)
                self.room = 0
        else:
            self.room -= size
            self._kept.append(output)
        if self.on_output:
            self.on_output(output)

    def fail(self, name: str, value: str, limit: str | None = None) -> None:
        self.limit = limit or self.limit
        self.add(failure(ExecutionError(name, value, self.error.traceback if self.error else "")))

    def execution(self) -> Execution:
        out, err = ("".join(each.text for each in self._kept if each.kind == kind) for kind in ("stdout", "stderr"))
        return Execution(out, err, [each.result for each in self._kept if each.result], self.error, self.limit, [])


class Interpreter:
    """Cells from several threads take turns."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._turn = threading.Lock()
        self._runner: int | None = None  # the thread whose turn it is
        self._news, self._interruption = threading.Event(), threading.Event()
        self._kernel: Kernel | None = None
        self._is_closed = False

    def run(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        on_output: Callable[[Output], object] | None = None,
    ) -> Execution:
        if not isinstance(code, str):
            raise TypeError(f"code must be a string, not {type(code).__name__}")
        if len(code) > LARGEST_CELL:
            raise ValueError(f"a cell can have {LARGEST_CELL >> 20} MiB: send data with write_file")
        if not (on_output is None or callable(on_output)):
            raise TypeError(f"on_output must be a function, not {type(on_output).__name__}")
        if self._runner == threading.get_ident():
            raise SandboxError("on_output cannot run code, since its own cell is still running")
        traits = self._handle.traits
        seconds, cell = validation.seconds(timeout, traits.timeout), _Cell(traits.output_limit, on_output)
        with self._turn:
            self._runner = threading.get_ident()
            self._interruption.clear()
            try:
                return self._judge_and_run(code, seconds, cell)
            finally:
                self._runner = None

    def interrupt(self) -> None:
        self._interruption.set()
        self._news.set()

    def close(self) -> None:
        self._is_closed = True
        if kernel := self._kernel:
            kernel.kill()

    def _judge_and_run(self, code: str, seconds: float | None, cell: _Cell) -> Execution:
        """A cell counts as the command `python3 -c CODE`. Elsewhere only what is run can be judged: once a kernel."""
        self._require_open()
        invocation = self._handle.invoke(["python3", "-c", code])
        if not isinstance(invocation, LocalInvocation):
            if self._kernel is None or self._kernel.has_ended or self._handle.takeover_reason:
                result = self._handle.invoke(["python3", "-c", _STANDS_FOR_CELLS]).run()
                if result.exit_code == _REFUSED and any(each.kind == "command" for each in result.denials):
                    return _refused(result, cell)
            return self._run(code, seconds, cell)
        with invocation:
            if invocation.refusal:
                return _refused(invocation.refusal, cell)
            execution = self._run(code, seconds, cell)
            said = execution.stderr + (execution.error.value if execution.error else "")
            result = invocation.finish(int(bool(execution.error)), said.encode(), execution.limit)
            return execution._replace(limit=result.limit, denials=result.denials)

    def _run(self, code: str, seconds: float | None, cell: _Cell) -> Execution:
        if self._kernel and self._kernel.has_ended:
            self._discard()
            cell.add(Output("stderr", _RESTARTED))
        kernel = self._kernel or self._start()
        try:
            kernel.send({"code": code, "env": {}})
            if not self._follow(kernel, cell, seconds or math.inf):
                fate = "Its variables are kept." if self._stop(kernel, cell) else f"It had to be killed. {_LOST}"
                cell.fail("Timeout", f"the cell was interrupted after {seconds:g} s. {fate}", "timeout")
        except Died as death:
            self._discard()
            self._require_open()
            cell.fail("KernelDied", f"the kernel has died: {printable(str(death))}. {_LOST}", death.limit)
        except BaseException:  # from the callback, or Ctrl-C
            cell.on_output = None
            if self._kernel and not cell.is_done and not self._stop(kernel, cell):
                self._kernel = kernel  # so that the next cell is told
            raise
        return cell.execution()

    def _follow(self, kernel: Kernel, cell: _Cell, seconds: float) -> bool:
        """False if the time ran out."""
        deadline = time.monotonic() + seconds

        def must_interrupt() -> bool:
            return cell.has_started and self._interruption.is_set()

        while not cell.is_done:
            if received := kernel.receive(deadline, must_interrupt):
                message, size = received
                cell.has_started |= message["type"] == "started"
                cell.is_done = message["type"] == "done"
                if output := output_of(message):
                    cell.add(output, size)
            elif must_interrupt():
                self._interruption.clear()
                kernel.interrupt()
            else:
                return False
        return True

    def _stop(self, kernel: Kernel, cell: _Cell) -> bool:
        """False if it took killing."""
        self._interruption.set()
        try:
            with suppress(Died, SandboxError):
                self._follow(kernel, cell, _GRACE)
        finally:
            if not cell.is_done:
                self._discard()
        return cell.is_done

    def _start(self) -> Kernel:
        kernel = self._kernel = Kernel(self._handle, self._install(), self._news)
        deadline, said = time.monotonic() + _TIME_TO_START, ""
        try:
            while received := kernel.receive(deadline, lambda: self._is_closed):
                if received[0]["type"] == "ready":
                    return kernel
                if output := output_of(received[0]):
                    said = (said + output.text)[-_LAST_WORDS:]
            raise Died(f"it was not ready within {_TIME_TO_START:g} s")
        except BaseException as error:
            self._discard()
            if not isinstance(error, Died):
                raise
            self._require_open()
            raise SandboxError(printable(f"IPython's kernel could not start: {error}. {said}".strip())) from None

    def _install(self) -> Installation:
        """Each time, since a reset takes the copies away."""
        handle = self._handle
        return install(lambda argv: Process(handle.start_program(argv, {})))

    def _discard(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.kill()

    def _require_open(self) -> None:
        if reason := self._handle.ended or (self._is_closed and "the interpreter is closed"):
            raise SandboxError(reason)


def _refused(refusal: Result, cell: _Cell) -> Execution:
    cell.fail("Refused", "\n".join(map(str, refusal.denials)))
    return cell.execution()._replace(denials=refusal.denials)
