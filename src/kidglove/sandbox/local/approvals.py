"""One sandbox's approval: which commands run, who is asked, and what their answers have granted."""

import os
import shlex
from contextlib import suppress

from kidglove.approval import grants
from kidglove.approval.grants import Saved
from kidglove.approval.judge import Verdict, judge
from kidglove.approval.questions import (
    ACCESS,
    ALWAYS,
    COMMAND,
    CONNECTION,
    NO,
    NOBODY,
    ONCE,
    SANDBOX,
    UNSANDBOXED,
    Access,
    Answer,
    Approver,
    Asker,
    Question,
)
from kidglove.backends.base import Backend
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.layering import FULL_ACCESS, NEVER, ON_FAILURE, READ_ONLY, UNTRUSTED
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within
from kidglove.sandbox.local.context import MountContext, TemporaryGrant
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.results import Denial, Refused

_NOTHING = Saved()
_LONGEST_REASON = 500


class Approvals:
    def __init__(self, runtime: Runtime, approver: Approver | None) -> None:
        self._runtime = runtime
        self._asker = Asker(approver, runtime.audit.answer)
        self.can_ask = approver is not None and runtime.policy.approval != NEVER
        self._saved = grants.load_saved(runtime.origin.folder)
        self._commands = set(self._saved.commands)
        self._hosts: set[str] = set()
        self._choices = (ONCE, SANDBOX, ALWAYS, NO) if runtime.origin.folder else (ONCE, SANDBOX, NO)

    def with_saved_grants(self, policy: Policy, backend: Backend) -> Policy:
        """A sandbox that was asked to be read-only, or never to ask, is no wider for what was once answered."""
        if policy.approval == NEVER or not backend.isolates:
            return policy
        may_write = policy.sandbox != READ_ONLY and not self._runtime.origin.review
        usable = Saved(
            read=_still_there(self._saved.read),
            write=_still_there(self._saved.write) if may_write else (),
            hosts=self._saved.hosts if backend.has_egress else (),
            git=self._saved.git if may_write and backend.can_protect else (),
        )
        return grants.widened(policy, usable, self._runtime.origin.folder)

    def admit(self, command: str | list[str], cwd: str, access: Access | None) -> TemporaryGrant:
        """Ask whatever must be asked, as one question. Raises Refused."""
        text = command if isinstance(command, str) else shlex.join(command)
        verdict = self._judge(command, cwd)
        self._runtime.audit.decision(text, verdict.decision, verdict.reason)
        if verdict.decision == "deny":
            raise Refused(verdict.reason, verdict.fix)
        if verdict.decision == "allow" and access is None:
            return TemporaryGrant()
        try:
            return self._ask(command, text, cwd, access or Access())
        except PolicyError as error:
            raise Refused(f"the access that it asks for cannot be granted ({error})", "ask for less") from None

    def forget_grants(self) -> None:
        self._hosts.clear()
        self._saved = grants.load_saved(self._runtime.origin.folder)

    def offer(self, denials: list[Denial], had: Access | None) -> Access | None:
        runtime = self._runtime
        if not (self.can_ask and runtime.policy.approval in (UNTRUSTED, ON_FAILURE)):
            return None
        fixes = [(each.target, each.fix) for each in denials if each.kind in ("read", "write")]
        access = grants.after_failure(fixes, runtime.workspace, had)
        try:
            return access if access and self._lacking(access, runtime.workspace) != _NOTHING else None
        except PolicyError:
            return None

    def end(self, grant: TemporaryGrant) -> None:
        for rule in (rule for host in grant.hosts for rule in grants.host_rules(host)):
            assert self._runtime.egress
            with suppress(SandboxError):  # The proxy has gone, and the grant with it.
                self._runtime.egress.revoke(rule)

    def may_connect(self, host: str) -> bool:
        wanted = Saved(hosts=(host,))
        question = Question(
            CONNECTION, "", "no rule in network.allow matches it", grants.as_flags(wanted), self._choices
        )
        try:
            answer = self._asker.ask(
                lambda: None if host in self._hosts else question, lambda yes: self._keep(wanted, yes.choice)
            )
        except Exception:
            return False  # There is no caller on this thread to tell. The log has the question, unanswered.
        return answer is None or answer.choice != NO

    def _judge(self, command: str | list[str], cwd: str) -> Verdict:
        runtime = self._runtime
        return judge(command, runtime.context.policy, workspace=runtime.workspace, cwd=cwd, remembered=self._commands)

    def _ask(self, command: str | list[str], text: str, cwd: str, access: Access) -> TemporaryGrant:
        runtime = self._runtime
        outside = self._outside_policy() if access.unsandboxed else None
        wanted = _NOTHING

        def pose() -> Question | None:
            nonlocal wanted
            verdict = self._judge(command, cwd)
            lacking = _NOTHING if outside else self._lacking(access, cwd)
            if lacking != _NOTHING and self._saved | lacking == self._saved:
                self._keep(lacking, SANDBOX)
                lacking = _NOTHING
            must_ask = verdict.decision != "allow"
            wanted = lacking._replace(commands=verdict.remember if must_ask else ())
            reasons = [verdict.reason] * must_ask + [str(access.reason)[:_LONGEST_REASON]] * bool(access.reason)
            reason = "; ".join(reasons) or "no reason was given"
            if outside:
                return Question(UNSANDBOXED, text, reason, (f"--sandbox {FULL_ACCESS}",), (ONCE, NO))
            if lacking != _NOTHING:
                return Question(ACCESS, text, reason, grants.as_flags(lacking), self._choices)
            return Question(COMMAND, text, reason, (), self._choices) if must_ask else None

        answer = self._asker.ask(pose, lambda yes: self._keep(wanted, yes.choice))
        if answer and answer.choice == NO:
            flags = (f"--sandbox {FULL_ACCESS}",) if outside else grants.as_flags(wanted)
            raise _refusal(answer, self._judge(command, cwd), flags)
        if outside:
            return TemporaryGrant(runtime.add_context(outside))
        if answer is None or answer.choice != ONCE:
            return TemporaryGrant()
        grant = TemporaryGrant(self._context_for(wanted), wanted.hosts)
        self._grant_hosts(wanted.hosts)
        return grant

    def _lacking(self, access: Access, cwd: str) -> Saved:
        runtime = self._runtime
        lacking = grants.wanted(access, runtime.context.policy, runtime.origin.folder, cwd)
        runtime.context.backend.check(grants.widened(runtime.context.policy, lacking, runtime.origin.folder))
        if (
            (lacking.read or lacking.write or lacking.git)
            and runtime.context.backend.isolates
            and "grants" not in runtime.backend.enforces
        ):
            raise PolicyError(f"the {runtime.backend.name} back end cannot grant a path while it runs")
        if runtime.origin.review and not all(is_within(path, runtime.workspace) for path in lacking.write):
            raise PolicyError("review mode leaves the host's files untouched")
        if runtime.broker and lacking.write:
            runtime.broker.check_grant(lacking.write)
        return lacking._replace(hosts=tuple(host for host in lacking.hosts if host not in self._hosts))

    def _outside_policy(self) -> Policy:
        origin = self._runtime.origin
        if origin.folder is None or origin.review or origin.image:
            raise PolicyError("the files that it works on exist only inside the sandbox")
        try:
            return self._runtime.policy.merge(Policy(sandbox=FULL_ACCESS))
        except PolicyError:
            raise PolicyError("the policy hides, protects or denies something, which only a sandbox enforces") from None

    def _keep(self, wanted: Saved, choice: str) -> None:
        if choice == ONCE:
            return
        self._runtime.context = self._context_for(wanted) or self._runtime.context
        self._grant_hosts(wanted.hosts)
        self._hosts.update(wanted.hosts)
        self._commands.update(wanted.commands)
        if choice == ALWAYS and self._runtime.origin.folder:
            grants.save(self._runtime.origin.folder, wanted)

    def _context_for(self, wanted: Saved) -> MountContext | None:
        if not (wanted.read or wanted.write or wanted.git):
            return None
        runtime = self._runtime
        return runtime.add_context(
            grants.widened(runtime.context.policy, wanted._replace(hosts=()), runtime.origin.folder)
        )

    def _grant_hosts(self, hosts: tuple[str, ...]) -> None:
        for host in hosts:
            assert self._runtime.egress
            for rule in grants.host_rules(host):
                self._runtime.egress.grant(rule)


def _refusal(answer: Answer, verdict: Verdict, flags: tuple[str, ...]) -> Refused:
    if answer is not NOBODY:
        said = f" and added: {answer.message}" if answer.message else ""
        return Refused(f"the user said no{said}", "only the user can, so do not try it another way")
    cause = verdict.reason if verdict.decision != "allow" else "it asks for more access"
    fixes = [" ".join(flags) or verdict.fix, "answer on a terminal, or with `kidglove approve`"]
    return Refused(f"{cause}, and nobody approved it", "; or ".join(filter(None, fixes)))


def _still_there(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if os.path.exists(path) and os.path.realpath(path) == path)
