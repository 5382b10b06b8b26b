"""One command's passage through approval: whether it runs, where, and with what that is taken back afterwards."""

from __future__ import annotations

import os
import time

from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.policy.layers import NEVER
from kidglove.record import Record
from kidglove.sandbox import validation
from kidglove.sandbox.local.job import Job, limit_from_evidence, next_number, run_to_end
from kidglove.sandbox.local.symptoms import Excerpt
from kidglove.sandbox.process import Process
from kidglove.sandbox.results import Denial, OwnShell, Result
from kidglove.sandbox.sink import Sink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.approval.questions import Access
    from kidglove.sandbox.local.context import MountContext
    from kidglove.sandbox.sandbox import Sandbox

REFUSED = 126
_LONGEST_TARGET = 200


class Refused(Exception):
    def __init__(self, reason: str, fix: str) -> None:
        self.reason, self.fix = reason, fix


class TemporaryGrant(Record):
    """What one command was granted, until it ends."""

    context: MountContext | None = None
    hosts: tuple[str, ...] = ()


class Invocation:
    """Making one judges the command, and asks if need be. Close it when the command has ended."""

    def __init__(
        self,
        sandbox: Sandbox,
        command: validation.Command,
        *,
        cwd: validation.Path | None = None,
        access: Access | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._runtime = runtime = sandbox._handle.runtime
        self._command = command
        self._access = access
        self._argv = validation.argv(command)
        self._cwd = os.path.normpath(os.path.join(runtime.workspace, cwd)) if cwd else runtime.workspace
        self._grant: TemporaryGrant | None = None
        self._number = 0
        self.refusal: Result | None = None
        if reason := runtime.takeover.reason:
            self._refuse(Refused(reason, "wait until control is handed back"))
        elif runtime.approvals or access is not None:
            try:
                self._admit(access)
            except Refused as refused:
                self._refuse(refused)
        self.context: MountContext = (self._grant and self._grant.context) or runtime.context
        self.lasts = self.context is runtime.context

    @property
    def is_sandboxed(self) -> bool:
        """False once it has left the sandbox that other commands run in."""
        return self.lasts or self.context.backend.isolates

    def run(self, on_start: Callable[[Job], None] | None = None, **options: Any) -> Result:
        """Run the command itself, and close."""
        if self.refusal:
            return self.refusal
        job = self._job(**options)
        if on_start:
            on_start(job)
        return run_to_end(job)

    def launch(self, *, stdout: int | None = None, stderr: int | None = None, **options: Any) -> Process:
        """Start the command itself. The invocation closes when it ends."""
        if self.refusal:
            return Process(self.refusal, self._sandbox, {})
        try:
            sinks = _sinks(stdout, stderr)
        except BaseException:
            self.close()
            raise
        return Process(self._job(interactive=True, **options), self._sandbox, sinks)

    def start(
        self, argv: list[str], *, stdout: int | None = None, stderr: int | None = None, **options: Any
    ) -> Process:
        """Start a shell that will be handed this command, and perhaps later ones. It is not judged or timed."""
        options["cwd"] = os.path.normpath(os.path.join(self._runtime.workspace, options.get("cwd") or ""))
        sinks = _sinks(stdout, stderr)
        job = Job(self._runtime, self.context, validation.argv(argv), interactive=True, resident=True, **options)
        return Process(job, self._sandbox, sinks)

    def __enter__(self) -> Invocation:
        """For a command that is handed to a shell from `start`. Its result comes from `finish`."""
        if not self.refusal and not self._number:
            self._runtime.setup.leave_behind()
            self._number, self._began, self._is_open = next_number(), time.monotonic(), True
            self._disk_hits = self.context.disk.hits if self.context.disk else 0
            self.context.before_command()
            self._runtime.audit.command(self._number, self._argv, ())
        return self

    def finish(self, exit_code: int, output: bytes, limit: str | None) -> Result:
        self._is_open = False
        duration = time.monotonic() - self._began
        denials = self.context.after_command(others_alive=True)
        refused = self._runtime.network_denials(self._began)
        excerpt = Excerpt()
        excerpt.add(output)
        said = excerpt.text()
        inferred = self.context.explainer.explain(said, b"", status=exit_code, cwd=self._cwd, argv=self._argv)
        denials += refused + [each for each in inferred if not (refused and each.kind == "network")]
        limit = limit or limit_from_evidence(self.context, self._disk_hits, exit_code, said)
        result = Result(exit_code, output, b"", duration, limit, denials)
        self._runtime.audit.result(self._number, result, refused)
        return result

    def __exit__(self, *_: object) -> None:
        if self._number and self._is_open:
            self.context.after_unreported_work(others_alive=True)
        self.close()

    def retry(self, result: Result) -> Invocation | None:
        """A invocation to run the command again, if the sandbox stopped it and the person grants what it lacked."""
        access = None if self.refusal else access_after(result, self._sandbox, self._access)
        invocation = Invocation(self._sandbox, self._command, cwd=self._cwd, access=access) if access else None
        if invocation and invocation.refusal:
            result.denials.extend(invocation.refusal.denials)  # which hold what the person said
            return None
        return invocation

    def close(self) -> list[Denial]:
        grant, self._grant = self._grant, None
        if grant is None or self._runtime.approvals is None:
            return []
        self._runtime.approvals.end(grant)
        return self._runtime.remove_context(grant.context) if grant.context else []

    def _job(self, **options: Any) -> Job:
        try:
            return Job(self._runtime, self.context, self._argv, cwd=self._cwd, on_end=self.close, **options)
        except BaseException:
            self.close()
            raise

    def _admit(self, access: Access | None) -> None:
        from kidglove.approval.questions import Access

        runtime = self._runtime
        if not isinstance(access, Access | None):
            raise TypeError(f"access must be an Access, not {type(access).__name__}")
        if runtime.context.ended:
            raise SandboxError(runtime.context.ended)
        is_asking = access and any((access.read, access.write, access.hosts, access.git_commit, access.unsandboxed))
        if not is_asking or not runtime.context.backend.isolates:
            access = None
        if access and runtime.policy.approval == NEVER:
            raise Refused('it asks for more access, and approval = "never"', "--ask-for-approval on-request")
        if runtime.approvals and not isinstance(self._command, OwnShell):
            command = self._command if isinstance(self._command, str) else list(map(os.fsdecode, self._argv))
            self._grant = runtime.approvals.admit(command, self._cwd, access)

    def _refuse(self, refused: Refused) -> None:
        text = self._command if isinstance(self._command, str) else os.fsdecode(b" ".join(self._argv))
        conceal = self._runtime.audit.concealed
        target = conceal(text)
        target = target if len(target) <= _LONGEST_TARGET else f"{target[:_LONGEST_TARGET]}..."
        denial = Denial("command", target, conceal(refused.reason), conceal(refused.fix))
        self._runtime.audit.denials([denial])
        self.refusal = Result(REFUSED, b"", b"", 0.0, None, [denial])


def access_after(result: Result, sandbox: Sandbox, had: Access | None) -> Access | None:
    """What to offer after this result, under the policies that ask on failure. It includes what the command `had`."""
    approvals = sandbox._handle.runtime.approvals
    return approvals.offer(result.denials, had) if approvals and result.exit_code and result.denials else None


def _sinks(stdout: int | None, stderr: int | None) -> dict[int, Sink]:
    given = {protocol.STDOUT: stdout, protocol.STDERR: stderr}
    return {kind: Sink(descriptor) for kind, descriptor in given.items() if descriptor is not None}
