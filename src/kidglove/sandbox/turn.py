"""One command's passage through approval: whether it runs, where, and with what that is taken back afterwards."""

from __future__ import annotations

import os
import time

from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.policy.layers import NEVER
from kidglove.record import Record
from kidglove.sandbox import requests
from kidglove.sandbox.job import Job, limit_from_evidence, next_number, run_to_end
from kidglove.sandbox.process import Process
from kidglove.sandbox.results import Denial, OwnShell, Result
from kidglove.sandbox.sink import Sink
from kidglove.sandbox.symptoms import Excerpt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.approval.questions import Access
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.sandbox.wing import Wing

REFUSED = 126
_LONGEST_TARGET = 200


class Refused(Exception):
    def __init__(self, reason: str, fix: str) -> None:
        self.reason, self.fix = reason, fix


class Loan(Record):
    """What one command was granted, until it ends."""

    wing: Wing | None = None
    hosts: tuple[str, ...] = ()


class Turn:
    """Making one judges the command, and asks if need be. Close it when the command has ended."""

    def __init__(
        self,
        sandbox: Sandbox,
        command: requests.Command,
        *,
        cwd: requests.Path | None = None,
        access: Access | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._core = core = sandbox._core
        self._command = command
        self._access = access
        self._argv = requests.argv(command)
        self._cwd = os.path.normpath(os.path.join(core.workspace, cwd)) if cwd else core.workspace
        self._loan: Loan | None = None
        self._number = 0
        self.refusal: Result | None = None
        if reason := core.hold.reason:
            self._refuse(Refused(reason, "wait until control is handed back"))
        elif core.gate or access is not None:
            try:
                self._admit(access)
            except Refused as refused:
                self._refuse(refused)
        self.place: Wing = (self._loan and self._loan.wing) or core.wing
        self.lasts = self.place is core.wing

    @property
    def is_sandboxed(self) -> bool:
        """False once it has left the sandbox that other commands run in."""
        return self.lasts or self.place.backend.isolates

    def run(self, on_start: Callable[[Job], None] | None = None, **options: Any) -> Result:
        """Run the command itself, and close."""
        if self.refusal:
            return self.refusal
        job = self._job(**options)
        if on_start:
            on_start(job)
        return run_to_end(job)

    def launch(self, *, stdout: int | None = None, stderr: int | None = None, **options: Any) -> Process:
        """Start the command itself. The turn closes when it ends."""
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
        options["cwd"] = os.path.normpath(os.path.join(self._core.workspace, options.get("cwd") or ""))
        sinks = _sinks(stdout, stderr)
        job = Job(self._core, self.place, requests.argv(argv), interactive=True, resident=True, **options)
        return Process(job, self._sandbox, sinks)

    def __enter__(self) -> Turn:
        """For a command that is handed to a shell from `start`. Its result comes from `finish`."""
        if not self.refusal and not self._number:
            self._core.setup.leave_behind()
            self._number, self._began, self._is_open = next_number(), time.monotonic(), True
            self._disk_hits = self.place.disk.hits if self.place.disk else 0
            self.place.before_command()
            self._core.ledger.command(self._number, self._argv, ())
        return self

    def finish(self, exit_code: int, output: bytes, limit: str | None) -> Result:
        self._is_open = False
        duration = time.monotonic() - self._began
        denials = self.place.after_command(others_alive=True)
        refused = self._core.network_denials(self._began)
        excerpt = Excerpt()
        excerpt.add(output)
        said = excerpt.text()
        inferred = self.place.explainer.explain(said, b"", status=exit_code, cwd=self._cwd, argv=self._argv)
        denials += refused + [each for each in inferred if not (refused and each.kind == "network")]
        limit = limit or limit_from_evidence(self.place, self._disk_hits, exit_code, said)
        result = Result(exit_code, output, b"", duration, limit, denials)
        self._core.ledger.result(self._number, result, refused)
        return result

    def __exit__(self, *_: object) -> None:
        if self._number and self._is_open:
            self.place.after_unreported_work(others_alive=True)
        self.close()

    def retry(self, result: Result) -> Turn | None:
        """A turn to run the command again, if the sandbox stopped it and the person grants what it lacked."""
        access = None if self.refusal else access_after(result, self._sandbox, self._access)
        turn = Turn(self._sandbox, self._command, cwd=self._cwd, access=access) if access else None
        if turn and turn.refusal:
            result.denials.extend(turn.refusal.denials)  # which hold what the person said
            return None
        return turn

    def close(self) -> list[Denial]:
        loan, self._loan = self._loan, None
        if loan is None or self._core.gate is None:
            return []
        self._core.gate.end(loan)
        return self._core.remove_wing(loan.wing) if loan.wing else []

    def _job(self, **options: Any) -> Job:
        try:
            return Job(self._core, self.place, self._argv, cwd=self._cwd, on_end=self.close, **options)
        except BaseException:
            self.close()
            raise

    def _admit(self, access: Access | None) -> None:
        from kidglove.approval.questions import Access

        core = self._core
        if not isinstance(access, Access | None):
            raise TypeError(f"access must be an Access, not {type(access).__name__}")
        if core.wing.ended:
            raise SandboxError(core.wing.ended)
        is_asking = access and any((access.read, access.write, access.hosts, access.git_commit, access.unsandboxed))
        if not is_asking or not core.wing.backend.isolates:
            access = None
        if access and core.policy.approval == NEVER:
            raise Refused('it asks for more access, and approval = "never"', "--ask-for-approval on-request")
        if core.gate and not isinstance(self._command, OwnShell):
            command = self._command if isinstance(self._command, str) else list(map(os.fsdecode, self._argv))
            self._loan = core.gate.admit(command, self._cwd, access)

    def _refuse(self, refused: Refused) -> None:
        text = self._command if isinstance(self._command, str) else os.fsdecode(b" ".join(self._argv))
        conceal = self._core.ledger.concealed
        target = conceal(text)
        target = target if len(target) <= _LONGEST_TARGET else f"{target[:_LONGEST_TARGET]}..."
        denial = Denial("command", target, conceal(refused.reason), conceal(refused.fix))
        self._core.ledger.denials([denial])
        self.refusal = Result(REFUSED, b"", b"", 0.0, None, [denial])


def access_after(result: Result, sandbox: Sandbox, had: Access | None) -> Access | None:
    """What to offer after this result, under the policies that ask on failure. It includes what the command `had`."""
    gate = sandbox._core.gate
    return gate.offer(result.denials, had) if gate and result.exit_code and result.denials else None


def _sinks(stdout: int | None, stderr: int | None) -> dict[int, Sink]:
    given = {protocol.STDOUT: stdout, protocol.STDERR: stderr}
    return {kind: Sink(descriptor) for kind, descriptor in given.items() if descriptor is not None}
