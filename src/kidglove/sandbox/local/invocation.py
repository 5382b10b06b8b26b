"""One command's way through approval: whether it runs, where, and with what that is taken back afterwards."""

from __future__ import annotations

import os

from kidglove.policy.layering import NEVER
from kidglove.sandbox import validation
from kidglove.sandbox.handle import Invocation
from kidglove.sandbox.local.job import Execution, LocalJob, next_number
from kidglove.sandbox.local.symptoms import Excerpt
from kidglove.sandbox.results import Denial, OwnShell, Refused, Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.approval.questions import Access
    from kidglove.sandbox.local.approvals import Approvals
    from kidglove.sandbox.local.context import MountContext, TemporaryGrant
    from kidglove.sandbox.local.runtime import Runtime

_REFUSED = 126
_LONGEST_TARGET = 200


class LocalInvocation(Invocation):
    """Making one judges the command, and asks if need be. Without `approvals`, every command may run."""

    def __init__(
        self,
        runtime: Runtime,
        approvals: Approvals | None,
        command: validation.Command,
        cwd: validation.Path | None = None,
        access: Access | None = None,
    ) -> None:
        self._runtime, self._approvals = runtime, approvals
        self._command, self._access = command, access
        self._argv = validation.argv(command)
        self._cwd = os.path.normpath(os.path.join(runtime.workspace, cwd)) if cwd else runtime.workspace
        self._grant: TemporaryGrant | None = None
        self._execution: Execution | None = None
        self.refusal: Result | None = None
        self.may_offer = not isinstance(command, OwnShell)
        if reason := runtime.takeover.refusal():
            self._refuse(Refused(reason, "wait until control is handed back"))
        elif approvals or access is not None:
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

    def start(self, **options: Any) -> LocalJob | Result:
        if self.refusal:
            return self.refusal
        try:
            return LocalJob(self._runtime, self.context, self._argv, cwd=self._cwd, on_end=self.close, **options)
        except BaseException:
            self.close()
            raise

    def offer(self, result: Result) -> Access | None:
        if not (result.exit_code and result.denials) or self.refusal or not self.may_offer:
            return None
        return self._approvals.offer(result.denials, self._access) if self._approvals else None

    def retry(self, result: Result) -> LocalInvocation | None:
        if (access := self.offer(result)) is None:
            return None
        again = LocalInvocation(self._runtime, self._approvals, self._command, self._cwd, access)
        if again.refusal:
            result.denials.extend(again.refusal.denials)  # which hold what the person said
            return None
        return again

    def close(self) -> list[Denial]:
        grant, self._grant = self._grant, None
        if grant is None or self._approvals is None:
            return []
        self._approvals.end(grant)
        return self._runtime.remove_context(grant.context) if grant.context else []

    # In place of `start`, for a command that is handed to a persistent shell: `with invocation:`, then `finish`.

    def __enter__(self) -> LocalInvocation:
        if not self.refusal:
            number = next_number()
            self._runtime.setup.leave_behind()
            self._execution = Execution(self._runtime, self.context, number, self._argv, self._cwd)
            self._runtime.audit.command(number, self._argv, ())
        return self

    def finish(self, exit_code: int, output: bytes, limit: str | None) -> Result:
        execution, self._execution = self._execution, None
        assert execution
        so_far = Result(exit_code, output, b"", execution.duration, limit, [])
        excerpt = Excerpt()
        excerpt.add(output)
        return execution.conclude(so_far, said := excerpt.text(), b"", said)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, access: Access | None) -> None:
        runtime = self._runtime
        if access is not None:
            from kidglove.approval.questions import Access

            if not isinstance(access, Access):
                raise TypeError(f"access must be an Access, not {type(access).__name__}")
        runtime.require_running()
        is_asking = access and any((access.read, access.write, access.hosts, access.git_commit, access.unsandboxed))
        if not is_asking or not runtime.context.backend.isolates:
            access = None
        if access and runtime.policy.approval == NEVER:
            raise Refused('it asks for more access, and approval = "never"', "--ask-for-approval on-request")
        if self._approvals and not isinstance(self._command, OwnShell):
            command = self._command if isinstance(self._command, str) else list(map(os.fsdecode, self._argv))
            self._grant = self._approvals.admit(command, self._cwd, access)

    def _refuse(self, refused: Refused) -> None:
        text = self._command if isinstance(self._command, str) else os.fsdecode(b" ".join(self._argv))
        conceal = self._runtime.audit.concealed
        target = conceal(text)
        target = target if len(target) <= _LONGEST_TARGET else f"{target[:_LONGEST_TARGET]}..."
        denial = Denial("command", target, conceal(refused.reason), conceal(refused.fix))
        self._runtime.audit.denials([denial])
        self.refusal = Result(_REFUSED, b"", b"", 0.0, None, [denial])
