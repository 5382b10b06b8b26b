"""One command, as its owner follows it."""

from __future__ import annotations

import errno
import itertools
import os
import time

from kidglove.api import requests
from kidglove.api.capture import Capture
from kidglove.api.exchange import Lost, error_from, whole_input
from kidglove.api.results import Result
from kidglove.api.symptoms import Excerpt
from kidglove.errors import SandboxError
from kidglove.guest import protocol
from kidglove.guest.lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from kidglove.api.core import Core
    from kidglove.api.results import Denial, Pty

# The guest enforces a timeout. This much later, it is the guest that has failed.
_GUEST_GRACE = 30.0

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)  # the last is for terminals

_numbers = itertools.count(1)


class Job:
    def __init__(
        self,
        core: Core,
        command: requests.Command,
        *,
        env: Mapping[str, str] | None,
        cwd: requests.Path | None,
        timeout: float | str | None,
        stdin: bytes | str | None = None,
        interactive: bool = False,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        setup: bool = False,
    ) -> None:
        self.core = core
        self.number = next(_numbers)
        self.started = False
        self.ending: tuple[int, str | None, bool] | None = None
        self._cwd = os.path.normpath(os.path.join(core.workspace, cwd)) if cwd else core.workspace
        self._excerpts = {protocol.STDOUT: Excerpt(), protocol.STDERR: Excerpt()}
        self._argv = requests.argv(command)
        self._streams_are_one = bool(pty or merge_stderr)
        self._timeout = requests.seconds(timeout, core.limits.timeout)
        given = None if stdin is None else requests.data(stdin)
        folder = requests.encoded(self._cwd, "cwd")
        request = {
            "op": "run",
            "command": self.number,
            "argv": self._argv,
            "env": core.environment | {b"PWD": folder} | (requests.environment(env) if env else {}),
            "cwd": folder,
            "timeout": self._timeout,
            "has_input": interactive or given is not None,
            "announce": interactive,
            "merge_stderr": bool(merge_stderr),
            **requests.terminal(pty),
        }
        self._disk_hits = core.disk.hits if core.disk else 0
        self._in_setup = setup
        if setup:
            core.begin_setup()
        else:
            core.leave_setup_behind()
        core.before_command()
        self._began = time.monotonic()
        try:
            self.exchange = core.open(**request)
        except BaseException:
            self.finish(others_alive=True)
            raise
        core.ledger.command(self.number, self._argv, env.values() if env else ())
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
                elif kind == protocol.EXITED:
                    self.ending = protocol.parse_exited(payload)
                elif kind == protocol.FAILED:
                    raise self._failure(payload)
                self.started = True
        except (Lost, protocol.ProtocolError) as error:
            # A guest that cannot be heard cannot be trusted to end the command either.
            explained = self.core.explain(Lost(error))
            self.core.stop(str(error))
            raise explained from None
        return output

    def _failure(self, payload: bytes) -> Exception:
        error = error_from(payload, self._cwd)
        if error.errno in _EXHAUSTED:
            return SandboxError(f"too many commands are running to start another ({error.strerror}): end some")
        return error

    def kill(self, limit: str | None = None) -> None:
        self.core.control("kill", command=self.number, limit=limit)

    def abandon(self) -> None:
        """Hanging up makes the guest kill the command."""
        with self.exchange:
            self.exchange.hang_up()
        self.finish(others_alive=True)

    def finish(self, *, others_alive: bool) -> list[Denial]:
        if self._in_setup:
            self._in_setup = False
            self.core.end_setup()
        return self.core.after_command(others_alive=others_alive)

    def result(self, stdout: bytes, stderr: bytes, *, cut_short: bool) -> Result:
        assert self.ending
        duration = time.monotonic() - self._began
        status, limit, others_alive = self.ending
        denials = self.finish(others_alive=others_alive)
        refused = self.core.network_denials(self._began)
        out, err = (excerpt.text() for excerpt in self._excerpts.values())
        # What a successful command prints as its output is data, such as a log of earlier failures.
        said = out if status or self._streams_are_one else b""
        inferred = self.core.explainer.explain(said, err, status=status, cwd=self._cwd, argv=self._argv)
        denials += refused + [each for each in inferred if not (refused and each.kind == "network")]
        limit = "output" if cut_short else limit or self._limit_from_evidence(status, err or out)
        result = Result(status, stdout, stderr, duration, limit, denials)
        self.core.ledger.result(self.number, result, refused)
        return result

    def _limit_from_evidence(self, status: int, complaints: bytes) -> str | None:
        disk = self.core.disk
        if disk:
            disk.check()
            if disk.hits > self._disk_hits or (status == 128 + signal.SIGXFSZ and self.core.policy.limits.disk):
                return "disk"
        # A program may clean up after itself before anything could be measured.
        asked = self.core.policy.limits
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
    assert job.core.limits.output
    capture = Capture(job.core.limits.output)
    try:
        while job.ending is None:
            if capture.add(job.receive()):
                job.kill("output")
    except BaseException:
        job.abandon()
        raise
    with job.exchange:
        return job.result(capture.joined(protocol.STDOUT), capture.joined(protocol.STDERR), cut_short=capture.cut_short)
