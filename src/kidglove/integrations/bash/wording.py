"""What a model reads. Pure."""

import re

from kidglove.policy.units import format_duration
from kidglove.sandbox.results import Denial, Result
from kidglove.text import printable

RESTARTED = "The shell was restarted in the workspace, and its jobs were ended."
STILL_RUNNING = "It is still running on its terminal. Call again with `input` alone: empty to wait, or keys to type."
REPLACED_PROGRAM = "The program that was on the terminal has been ended."

_LIMITS = {
    "memory": "The sandbox's memory limit was reached. Use less at once, such as fewer parallel jobs.",
    "pids": "The sandbox's limit on processes was reached. End background jobs, or run fewer at once.",
    "disk": "The sandbox's disk limit was reached. Remove files that you made and no longer need.",
    "output": "The sandbox's output limit was reached. Write the output to a file, and search that.",
}
_ACTIONS = {"read": "reading", "write": "writing", "network": "connecting to"}
_FIELDS = {"--read": "read", "--write": "write", "--allow-host": "hosts", "--git": "git_commit"}
_COLOURS_AND_MOVES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[=>78]|\([0B])")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def about(timeout: float, max_output: int, *, is_confined: bool, may_ask: bool) -> str:
    text = (
        "Run a command in a persistent bash shell. The folder, variables, functions and background jobs carry over "
        "between calls. Without `input` there is no terminal, so use non-interactive flags. A command is ended after "
        f"{format_duration(timeout)} unless you set `timeout`; start servers with `command >log 2>&1 &`. "
        f"Output beyond {max_output} bytes is cut in the middle."
    )
    if is_confined:
        text += " The shell is in a sandbox, which limits files and the network. A result says what was refused."
    if may_ask:
        text += " If the task needs more, ask for the least that will do, with a `reason`: the user decides."
    return text


def timed_out(seconds: float, *, is_ceiling: bool) -> str:
    instead = "That is the most that the policy allows" if is_ceiling else "Set a longer `timeout`"
    return (
        f"The command timed out after {format_duration(seconds)}, and its processes were ended. "
        f"{instead}{':' if is_ceiling else ', or'} run it in the background with `command >log 2>&1 &`."
    )


def describe(result: Result, *, may_ask: bool) -> str:
    output = plain(result.stdout).rstrip("\n")
    lines = remarks(result, may_ask=may_ask)
    if result.exit_code:
        lines.append(f"[exit code {result.exit_code}]")
    return "\n".join([output] * bool(output) + lines) or "[no output]"


def plain(output: str) -> str:
    """Without what only a terminal understands. An escape that is left would be one in the caller's log too."""
    text = _COLOURS_AND_MOVES.sub("", output).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROLS.sub("\ufffd", text)


def remarks(result: Result, *, may_ask: bool) -> list[str]:
    notes = plain(result.stderr).splitlines()
    if result.limit in _LIMITS:
        notes.append(_LIMITS[result.limit])
    notes += [printable(_refusal(denial, may_ask)) for denial in result.denials]
    return [f"[{note}]" for note in notes]


def _refusal(denial: Denial, may_ask: bool) -> str:
    if denial.kind == "command":
        return (
            f"The command was not run: {denial.reason}. Do not try to get the same effect another way. "
            f"Go on without it, or tell the user. To allow it: {denial.fix}"
        )
    if denial.is_withheld:
        return (
            f"The change to {denial.target} holds in the sandbox only: {denial.reason}. Tell the user, who can read it"
            f" with `kidglove diff` and accept it with: {denial.fix}"
        )
    refused = f"The sandbox refused {_ACTIONS[denial.kind]} {denial.target}: {denial.reason}."
    fields = [f"`{field}`" for flag, field in _FIELDS.items() if flag in denial.fix.split()]
    if may_ask and fields:
        return f"{refused} If the task needs it, call again with {' and '.join(fields)} and a `reason` ({denial.fix})."
    return f"{refused} Trying again will not help. Do without it, or tell the user, who can allow it: {denial.fix}"
