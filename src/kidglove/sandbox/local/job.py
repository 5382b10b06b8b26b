"""One command, as its owner follows it."""

from __future__ import annotations

import errno
import itertools
import os
import time

from kidglove.core import protocol
from kidglove.core.posix import signal
from kidglove.errors import SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.capture import Capture
from kidglove.sandbox.local.exchange import Lost, error_from, input_frames, whole_input
from kidglove.sandbox.local.symptoms import Excerpt
from kidglove.sandbox.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from kidglove.sandbox.local.context import MountContext
    from kidglove.sandbox.local.runtime import Runtime
    from kidglove.sandbox.results import Denial, Pty
    from kidglove.sandbox.sink import Sink

# The guest enforces a timeout. This much later, it is the guest that has failed.
_GUEST_GRACE = 30.0

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)  # the last is for terminals

next_number = itertools.count(1).__next__


class Job:
    """A `resident` is a shell that is handed commands: it has no timeout, and does not count as one itself."""

    def __init__(
        self,
        runtime: Runtime,
        context: MountContext,
        argv: list[bytes],
        *,
        cwd: str,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        stdin: bytes | str | None = None,
        interactive: bool = False,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        setup: bool = False,
        user: str | int | None = None,
        resident: bool = False,
        on_end: Callable[[], list[Denial]] = list,
    ) -> None:
        assert runtime.limits.output
        self.runtime = runtime
        self.context = context
        self.output_limit = runtime.limits.output
        self.number = next_number()
        self.started = False
        self.pid = 0  # inside, by the guest's own account
        self.ending: tuple[int, str | None, bool] | None = None
        self._cwd = cwd
        self._on_end = on_end
        self._is_counted = True
        self._excerpts = {protocol.STDOUT: Excerpt(), protocol.STDERR: Excerpt()}
        self._argv = argv
        self._streams_are_one = bool(pty or merge_stderr)
        self._timeout = validation.seconds(timeout, None if resident else runtime.limits.timeout)
        given = None if stdin is None else validation.data(stdin)
        folder = validation.encoded(self._cwd, "cwd")
        account = runtime.account(user) if context.backend.isolates or user is not None else None
        own_variables = validation.environment(account.variables(runtime, is_default=user is None)) if account else {}
        request = {
            "op": "run",
            "command": self.number,
            "argv": self._argv,
            "env": context.environment
            | own_variables
            | {b"PWD": folder}
            | (validation.environment(env) if env else {}),
            "cwd": folder,
            "account": account.ids if account else None,
            "timeout": self._timeout,
            "has_input": interactive or given is not None,
            "announce": interactive,
            "merge_stderr": bool(merge_stderr),
            **validation.terminal(pty),
        }
        self._disk_hits = context.disk.hits if context.disk else 0
        self._in_setup = setup
        if setup:
            runtime.setup.begin_command(runtime.egress)
        else:
            runtime.setup.leave_behind()
        context.before_command()
        self._began = time.monotonic()
        try:
            self.exchange = context.open(**request)
        except BaseException:
            self.finish(others_alive=True)
            raise
        if resident:
            self._is_counted = False
            context.after_unreported_work(others_alive=True)
        else:
            runtime.audit.command(self.number, self._argv, env.values() if env else ())
        if given is not None:
            self.exchange.queue(whole_input(given))

    def receive(self) -> list[tuple[int, bytes]]:
        """Wait for news, and return what of it is output."""
        output = []
        try:
            for kind, payload in self.exchange.receive(self._timeout and self._timeout + _GUEST_GRACE):
                if kind in self._excerpts:
                    self._excerpts[kind].add(payload)
                    output.append((kind, payload))
                elif kind == protocol.STARTED:
                    self.pid = int.from_bytes(payload[:4], "little")
                elif kind == protocol.EXITED:
                    self.ending = protocol.parse_exited(payload)
                elif kind == protocol.FAILED:
                    raise self._failure(payload)
                self.started = True
        except (Lost, protocol.ProtocolError) as error:
            if self.context.was_reset:
                self.ending = 128 + signal.SIGKILL, None, False
                return output
            # A guest that cannot be heard cannot be trusted to end the command either.
            explained = self.context.explain(Lost(error))
            if not self.context.ended:
                self.runtime.stop(str(error))
            raise explained from None
        return output

    def _failure(self, payload: bytes) -> Exception:
        error = error_from(payload, self._cwd)
        if error.errno in _EXHAUSTED:
            return SandboxError(f"too many commands are running to start another ({error.strerror}): end some")
        return error

    def kill(self, limit: str | None = None) -> None:
        self.context.control("kill", command=self.number, limit=limit)

    def control(self, op: str, **fields: object) -> bool:
        try:
            return self.context.control(op, command=self.number, **fields)
        except SandboxError:
            if not self.context.ended:
                raise
            return False

    def write(self, content: bytes) -> None:
        try:
            for frame in input_frames(content):
                self.exchange.send(frame)
        except ConnectionResetError:
            raise BrokenPipeError("the command has ended") from None

    def end_input(self) -> None:
        try:
            self.exchange.send(protocol.frame(protocol.END))
        except ConnectionError:
            pass

    def splice(self, sink: Sink) -> None:
        self.exchange.splice_bulk(protocol.STDOUT, sink)

    def hang_up(self) -> None:
        """The guest then kills the command. It also wakes a thread that is writing."""
        self.exchange.hang_up()

    def close(self) -> None:
        self.exchange.__exit__()

    def abandon(self) -> None:
        self.hang_up()
        self.close()
        self.finish(others_alive=True)

    def finish(self, *, others_alive: bool) -> list[Denial]:
        if self._in_setup:
            self._in_setup = False
            self.runtime.setup.end_command(self.runtime.egress)
        moved = self.context.after_command(others_alive=others_alive) if self._is_counted else []
        return moved + self._on_end()

    def result(self, stdout: bytes, stderr: bytes, *, cut_short: bool) -> Result:
        assert self.ending
        duration = time.monotonic() - self._began
        status, limit, others_alive = self.ending
        if not self._is_counted:
            return Result(status, stdout, stderr, duration, "output" if cut_short else limit, [])
        denials = self.finish(others_alive=others_alive)
        refused = self.runtime.network_denials(self._began)
        out, err = (excerpt.text() for excerpt in self._excerpts.values())
        # What a successful command prints as its output is data, such as a log of earlier failures.
        said = out if status or self._streams_are_one else b""
        inferred = self.context.explainer.explain(said, err, status=status, cwd=self._cwd, argv=self._argv)
        denials += refused + [each for each in inferred if not (refused and each.kind == "network")]
        limit = (
            "output" if cut_short else limit or limit_from_evidence(self.context, self._disk_hits, status, err or out)
        )
        result = Result(status, stdout, stderr, duration, limit, denials)
        self.runtime.audit.result(self.number, result, refused)
        return result


def limit_from_evidence(context: MountContext, disk_hits_before: int, status: int, complaints: bytes) -> str | None:
    if status and context.instance and not context.ended and (hit := context.instance.limit_hit()):
        return hit
    disk = context.disk
    if disk:
        disk.check()
        if disk.hits > disk_hits_before or (status == 128 + signal.SIGXFSZ and context.policy.limits.disk):
            return "disk"
    # A program may clean up after itself before anything could be measured.
    asked = context.policy.limits
    if status and asked.disk and _mentions(complaints, errno.ENOSPC, errno.EFBIG):
        return "disk"
    if status and asked.memory and _mentions(complaints, errno.ENOSPC):  # which also sizes /tmp
        return "disk"
    if status and asked.pids and any(sign in complaints for sign in _NO_MORE_TASKS):
        return "pids"
    return None


_NO_MORE_TASKS = (b"fork: Resource temp", b"fork: retry", b"Cannot fork", b"can't start new thread")


def _mentions(text: bytes, *codes: int) -> bool:
    return any(os.strerror(code).encode() in text for code in codes)


def run_to_end(job: Job) -> Result:
    capture = Capture(job.output_limit)
    try:
        while job.ending is None:
            if capture.add(job.receive()):
                job.kill("output")
    except BaseException:
        job.abandon()
        raise
    try:
        return job.result(capture.joined(protocol.STDOUT), capture.joined(protocol.STDERR), cut_short=capture.cut_short)
    finally:
        job.close()
