"""One command on a server. `Process` and `run_to_end` follow it as they do a local one."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kidglove.core import protocol
from kidglove.errors import PolicyError, SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.local.invocation import Invocation
from kidglove.sandbox.local.job import Job
from kidglove.sandbox.remote.transport import PIECE, Answer, Ended, malformed
from kidglove.sandbox.results import Denial, Pty, Result

if TYPE_CHECKING:
    from kidglove.approval.questions import Access
    from kidglove.sandbox.remote.sandbox import RemoteSandbox
    from kidglove.sandbox.sink import Sink

_KINDS = {"stdout": protocol.STDOUT, "stderr": protocol.STDERR}
_BY_RESET = Answer({"exit_code": 137, "limit": None, "duration": 0.0, "denials": []})


class RemoteInvocation(Invocation):
    """The server judges the command, and nobody is asked."""

    def __init__(
        self, sandbox: RemoteSandbox, command: validation.Command, cwd: validation.Path | None, access: Access | None
    ) -> None:
        if access is not None:
            raise PolicyError("a server grants no access beyond its template: choose another template")
        words = list(map(os.fsdecode, validation.argv(command)))
        self._sandbox = self._remote = sandbox
        self._what = {"script": command} if isinstance(command, str) else {"argv": words}
        self._where = sandbox._absolute(cwd or "", "cwd")
        self.refusal = self._grant = None

    def retry(self, result: Result) -> None:
        return None

    def _job(self, **options: Any) -> Job:
        return RemoteJob(self._remote, {**self._what, "cwd": self._where}, **options)


class RemoteJob(Job):
    def __init__(
        self,
        sandbox: RemoteSandbox,
        what: Mapping[str, object],
        *,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        stdin: bytes | str | None = None,
        interactive: bool = False,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        setup: bool = False,
        user: str | int | None = None,
    ) -> None:
        if setup:
            raise PolicyError("on a server the setup is a template's: ask its operator to add the command there")
        given = None if stdin is None else validation.data(stdin)
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in validation.environment(env or {}).items()}
        validation.terminal(pty)
        self._box, self._resets = sandbox, sandbox._resets
        self.output_limit = sandbox._output_limit
        self.ending = None
        self._is_announced = not interactive
        self._handle = sandbox._call(
            "start",
            **what,
            env=sandbox._variables | variables,
            user=account(user),
            timeout=validation.seconds(timeout, sandbox._timeout),
            has_input=interactive or given is not None,
            merge_stderr=bool(merge_stderr),
            pty=(Pty() if pty is True else pty)._asdict() if pty else None,
        ).get("handle", int)
        if given is not None:  # on a thread, so that neither side waits for the other to read
            threading.Thread(target=self._feed, args=(given,), name="kidglove-input", daemon=True).start()

    def receive(self) -> list[tuple[int, bytes]]:
        if not self._is_announced:  # `Process` waits for the first news, which is that it has started.
            self._is_announced = True
            return []
        try:
            answer = self._call("output")
        except Ended:
            if self._resets == self._box._resets:
                raise
            self._end(_BY_RESET)
            return []
        output, start = [], 0
        for piece in answer.each("pieces"):
            kind, end = _KINDS.get(piece.get("stream", str)), start + piece.get("size", int)
            if kind is None or not start <= end <= len(answer.data):
                raise malformed()
            output.append((kind, answer.data[start:end]))
            start = end
        if ending := answer.optional("ending", dict):
            self._end(Answer(ending))
        return output

    def write(self, content: bytes) -> None:
        try:
            for start in range(0, len(content), PIECE):
                self._call("input", content[start : start + PIECE])
        except Ended:
            raise BrokenPipeError("the command has ended") from None

    def end_input(self) -> None:
        with suppress(Ended, BrokenPipeError):
            self._call("end_input")

    def control(self, op: str, **fields: object) -> bool:
        if op == "stop_forwarding":  # Its own pipe stays open, so it is told as a broken one would tell it.
            op, fields = "signal", {"signal": int(signal.SIGPIPE)}
        try:
            self._call(op, **fields)
        except (Ended, BrokenPipeError):
            return False
        return True

    def kill(self, limit: str | None = None) -> None:
        self.control("kill")

    def splice(self, sink: Sink) -> None:
        """There is no descriptor to move bytes from."""

    def hang_up(self) -> None:
        if self.ending is None:
            with suppress(SandboxError):
                self._call("abandon")

    def close(self) -> None:
        """The server forgets a command once it has told of its end."""

    def finish(self, *, others_alive: bool) -> list[Denial]:
        return []

    def result(self, stdout: bytes, stderr: bytes, *, cut_short: bool) -> Result:
        limit = "output" if cut_short else self._outcome.limit
        return self._outcome._replace(stdout_bytes=stdout, stderr_bytes=stderr, limit=limit)

    def _end(self, ending: Answer) -> None:
        status, limit = ending.get("exit_code", int), ending.optional("limit", str)
        self._outcome = Result(status, b"", b"", ending.get("duration", float), limit, ending.denials())
        self.ending = status, limit, True

    def _feed(self, content: bytes) -> None:
        try:
            self.write(content)
            self.end_input()
        except BrokenPipeError:
            pass  # It ended without reading it all.
        except (SandboxError, OSError):
            self.hang_up()  # It must not take a part of its input for the whole.

    def _call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        return self._box._call(operation, data, handle=self._handle, **fields)


def account(user: str | int | None) -> str | None:
    if isinstance(user, bool) or not isinstance(user, str | int | None):
        raise TypeError(f"user must be a name or a number, not {type(user).__name__}")
    return None if user is None else "root" if str(user) == "0" else str(user)
