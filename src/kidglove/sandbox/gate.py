"""One sandbox's approval: which commands run, who is asked, and what their answers have granted."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress

from kidglove.approval import grants, saved
from kidglove.approval.asking import NOBODY, Asker
from kidglove.approval.judge import judge
from kidglove.approval.questions import (
    ACCESS,
    ALWAYS,
    COMMAND,
    CONNECTION,
    NO,
    ONCE,
    SANDBOX,
    UNSANDBOXED,
    Access,
    Question,
)
from kidglove.approval.saved import Saved
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.layers import FULL_ACCESS, NEVER, ON_FAILURE, READ_ONLY, UNTRUSTED
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within
from kidglove.sandbox.turn import Loan, Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.approval.judge import Verdict
    from kidglove.approval.questions import Answer, Approver
    from kidglove.backends.base import Backend
    from kidglove.sandbox.core import Core
    from kidglove.sandbox.results import Denial
    from kidglove.sandbox.wing import Wing

_NOTHING = Saved()
_LONGEST_REASON = 500


class Gate:
    def __init__(self, core: Core, approver: Approver | None) -> None:
        self._core = core
        self._asker = Asker(approver, core.ledger.answer)
        self.can_ask = approver is not None and core.policy.approval != NEVER
        self._saved = saved.load(core.origin.folder)
        self._commands = set(self._saved.commands)
        self._hosts: set[str] = set()
        self._choices = (ONCE, SANDBOX, ALWAYS, NO) if core.origin.folder else (ONCE, SANDBOX, NO)

    def with_saved_grants(self, policy: Policy, backend: Backend) -> Policy:
        """A sandbox that was asked to be read-only, or never to ask, is no wider for what was once answered."""
        if policy.approval == NEVER or not backend.isolates:
            return policy
        may_write = policy.sandbox != READ_ONLY and not self._core.origin.review
        usable = Saved(
            read=_still_there(self._saved.read),
            write=_still_there(self._saved.write) if may_write else (),
            hosts=self._saved.hosts if backend.has_egress else (),
            git=self._saved.git if may_write and backend.can_protect else (),
        )
        return grants.widened(policy, usable, self._core.origin.folder)

    def admit(self, command: str | list[str], cwd: str, access: Access | None) -> Loan:
        """Ask whatever must be asked, as one question. Raises Refused."""
        text = command if isinstance(command, str) else shlex.join(command)
        verdict = self._judge(command, cwd)
        self._core.ledger.decision(text, verdict.decision, verdict.reason)
        if verdict.decision == "deny":
            raise Refused(verdict.reason, verdict.fix)
        if verdict.decision == "allow" and access is None:
            return Loan()
        try:
            return self._ask(command, text, cwd, access or Access())
        except PolicyError as error:
            raise Refused(f"the access that it asks for cannot be granted ({error})", "ask for less") from None

    def forget_grants(self) -> None:
        self._hosts.clear()
        self._saved = saved.load(self._core.origin.folder)

    def offer(self, denials: list[Denial], had: Access | None) -> Access | None:
        core = self._core
        if not (self.can_ask and core.policy.approval in (UNTRUSTED, ON_FAILURE)):
            return None
        fixes = [(each.target, each.fix) for each in denials if each.kind in ("read", "write")]
        access = grants.after_failure(fixes, core.workspace, had)
        try:
            return access if access and self._lacking(access, core.workspace) != _NOTHING else None
        except PolicyError:
            return None

    def end(self, loan: Loan) -> None:
        for rule in (rule for host in loan.hosts for rule in grants.host_rules(host)):
            assert self._core.egress
            with suppress(SandboxError):  # The proxy has gone, and the grant with it.
                self._core.egress.revoke(rule)

    def hold_connection(self, host: str) -> bool:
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
        core = self._core
        return judge(command, core.wing.policy, workspace=core.workspace, cwd=cwd, remembered=self._commands)

    def _ask(self, command: str | list[str], text: str, cwd: str, access: Access) -> Loan:
        core = self._core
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
            return Loan(core.add_wing(outside))
        if answer is None or answer.choice != ONCE:
            return Loan()
        loan = Loan(self._wing_for(wanted), wanted.hosts)
        self._grant_hosts(wanted.hosts)
        return loan

    def _lacking(self, access: Access, cwd: str) -> Saved:
        core = self._core
        lacking = grants.wanted(access, core.wing.policy, core.origin.folder, cwd)
        core.wing.backend.check(grants.widened(core.wing.policy, lacking, core.origin.folder))
        if (
            (lacking.read or lacking.write or lacking.git)
            and core.wing.backend.isolates
            and "grants" not in core.backend.enforces
        ):
            raise PolicyError(f"the {core.backend.name} back end cannot grant a path while it runs")
        if core.origin.review and not all(is_within(path, core.workspace) for path in lacking.write):
            raise PolicyError("review mode leaves the host's files untouched")
        if core.broker and lacking.write:
            core.broker.check_grant(lacking.write)
        return lacking._replace(hosts=tuple(host for host in lacking.hosts if host not in self._hosts))

    def _outside_policy(self) -> Policy:
        origin = self._core.origin
        if origin.folder is None or origin.review or origin.image:
            raise PolicyError("the files that it works on exist only inside the sandbox")
        try:
            return self._core.policy.merge(Policy(sandbox=FULL_ACCESS))
        except PolicyError:
            raise PolicyError("the policy hides, protects or denies something, which only a sandbox enforces") from None

    def _keep(self, wanted: Saved, choice: str) -> None:
        if choice == ONCE:
            return
        self._core.wing = self._wing_for(wanted) or self._core.wing
        self._grant_hosts(wanted.hosts)
        self._hosts.update(wanted.hosts)
        self._commands.update(wanted.commands)
        if choice == ALWAYS and self._core.origin.folder:
            saved.add(self._core.origin.folder, wanted)

    def _wing_for(self, wanted: Saved) -> Wing | None:
        if not (wanted.read or wanted.write or wanted.git):
            return None
        core = self._core
        return core.add_wing(grants.widened(core.wing.policy, wanted._replace(hosts=()), core.origin.folder))

    def _grant_hosts(self, hosts: tuple[str, ...]) -> None:
        for host in hosts:
            assert self._core.egress
            for rule in grants.host_rules(host):
                self._core.egress.grant(rule)


def _refusal(answer: Answer, verdict: Verdict, flags: tuple[str, ...]) -> Refused:
    if answer is not NOBODY:
        said = f" and added: {answer.message}" if answer.message else ""
        return Refused(f"the user said no{said}", "only the user can, so do not try it another way")
    cause = verdict.reason if verdict.decision != "allow" else "it asks for more access"
    fixes = [" ".join(flags) or verdict.fix, "answer on a terminal, or with `kidglove approve`"]
    return Refused(f"{cause}, and nobody approved it", "; or ".join(filter(None, fixes)))


def _still_there(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if os.path.exists(path) and os.path.realpath(path) == path)
