"""Claude Code's PreToolUse hook: from one tool call to a decision."""

import os
import shlex
import sys

from kidglove.approval import grants
from kidglove.core.helpers import PACKAGE_PARENT
from kidglove.errors import KidgloveError
from kidglove.host.sessions import name_for
from kidglove.integrations.hook import file_tools
from kidglove.integrations.hook.event import ALLOW, ASK, DENY, Decision, Event, read_event
from kidglove.policy.layering import FULL_ACCESS, NEVER
from kidglove.policy.model import Policy
from kidglove.sandbox.named.handle import NamedHandle
from kidglove.sandbox.named.starting import ensure
from kidglove.text import printable

__all__ = ["decide", "read_event", "settings"]

_SHELL_TOOLS = ("Bash", "Monitor")
_TOOLS = (*_SHELL_TOOLS, "PowerShell", *file_tools.TOOLS, "WebFetch")
_LONGEST_SHOWN = 2000  # of a description, in JavaScript's characters
_CLAUDES_DEADLINE = 120  # seconds: longer than our own, since passing it lets the call through

# Claude Code runs this in the workspace, where a sandbox could have left a `kidglove` package for Python to find.
_KIDGLOVE = (sys.executable, "-EP", "-m", "kidglove")


def settings(arguments: list[str]) -> dict[str, object]:
    """`|| exit 2` covers what we cannot: a Python that is missing, fails to start or is killed."""
    hook = {
        "type": "command",
        "command": f"{shlex.join([*_KIDGLOVE, *arguments])} || exit 2",
        "timeout": _CLAUDES_DEADLINE,
    }
    return {"hooks": {"PreToolUse": [{"matcher": "|".join(_TOOLS), "hooks": [hook]}]}}


def decide(event: Event, workspace: str, policy: Policy, idle: float | None) -> dict[str, object] | None:
    """The reply. None leaves the call to Claude Code's own permissions."""
    decision: Decision | None = None
    if event.tool == "WebFetch":
        from kidglove.integrations.hook.web_fetch import judge_fetch

        hosts = () if policy.approval == NEVER else grants.load_saved(workspace).hosts
        decision = judge_fetch(event.text("url"), policy, hosts)
    elif event.tool == "PowerShell" or (event.tool == "Monitor" and event.input.get("ws") is not None):
        decision = Decision(DENY, "this call would run outside the sandbox: use a Bash command")
    elif event.tool in _TOOLS:
        box = ensure(f"claude-{name_for(event.session)[:16]}", workspace, policy, idle)
        _require_safe_installation(box, policy)
        is_shell = event.tool in _SHELL_TOOLS
        decision = _judge_command(event, box, policy) if is_shell else file_tools.judge_use(event, box)
    return decision.reply() if decision else None


def _judge_command(event: Event, box: NamedHandle, policy: Policy) -> Decision:
    """Every command is wrapped, so one that imitates the wrapper is merely run inside, like any other."""
    from kidglove.approval.judge import judge

    command = event.text("command")
    # As in Claude Code's own shell, a subagent or a background command leaves the folder as it was.
    folder = event.cwd if event.is_subagent else box.call("folder", base=event.cwd).get("folder", str)
    keeps_folder = event.tool == "Bash" and not (event.is_subagent or event.input.get("run_in_background"))
    remembered = grants.load_saved(box.workspace).commands
    verdict = judge(command, policy, workspace=box.workspace, cwd=folder, remembered=remembered)
    if verdict.decision not in (ALLOW, ASK):
        return Decision(DENY, f"the command was not run: {verdict.reason}", verdict.fix)

    asks = verdict.decision == ASK
    issued = box.call("ticket", command=command, folder=folder, is_approved=asks, keeps_folder=keeps_folder)
    ticket = issued.get("ticket", str)
    rewritten = event.input | {"command": shlex.join([*_KIDGLOVE, "exec", box.id, "--ticket", ticket])}
    if not asks:
        return Decision(ALLOW, verdict.reason, input=rewritten)
    # Claude Code's prompt has the rewritten command, and only ten lines of a reason, so the real one goes in the
    # description. The bar keeps the command's own lines from passing for ours.
    lines = [f"In {folder}, inside kidglove:", *(f"  | {line}" for line in command.split("\n"))]
    shown = "\n".join(map(printable, lines))
    is_cut = len(shown.encode("utf-16-le")) // 2 > _LONGEST_SHOWN
    warning = f"THE COMMAND HAS {len(command):,} CHARACTERS, AND ONLY ITS START IS SHOWN. " * is_cut
    return Decision(ASK, warning + verdict.reason, input=rewritten | {"description": shown})


def _require_safe_installation(box: NamedHandle, policy: Policy) -> None:
    if policy.sandbox == FULL_ACCESS:
        return
    for folder in (f"{PACKAGE_PARENT}/kidglove", sys.prefix, sys.base_prefix):
        if box.path_refusal(os.path.join(folder, "any.py"), "write") is None:
            raise KidgloveError(
                f"the sandbox can write to {printable(folder)}, which the hook runs on the host: install kidglove"
                " outside the workspace, for instance with pipx, or add that folder to filesystem.protect"
            )
