"""Whether a command runs, asks or is refused. Nothing is run, and nobody is asked."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kidglove.policy.model import Policy
from kidglove.record import Record


class Verdict(Record):
    decision: str  # "allow", "ask" or "deny"
    reason: str  # names the simple command and the rule, worded so that a model can adapt
    fix: str = ""  # for ask and deny: how the user could allow it
    remember: tuple[str, ...] = ()  # for ask: the entries which, passed back in `remembered`, end this question


def judge(
    command: str | Sequence[str],
    policy: Policy,
    *,
    workspace: str | None,
    cwd: str | None = None,
    remembered: Collection[str] = (),
) -> Verdict:
    """A str is bash text, and a sequence is argv. `remembered` holds a person's earlier answers."""
    rules = policy.commands
    is_confined = policy.sandbox != "danger-full-access" and policy.backend != "process"
    if policy.approval == "never" and is_confined and not (rules.deny or rules.ask):
        # No reading could change this, so a default run does not load the parser.
        return Verdict("allow", "no rule restricts commands, and the sandbox confines it")
    from kidglove.approval.evaluation import RuleEvaluation

    return Verdict(*RuleEvaluation(command, policy, workspace, cwd, remembered).decide())
