"""`kidglove run`."""

from __future__ import annotations

import json
import os

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.cli import say
from kidglove.cli.project import chosen_workspace
from kidglove.cli.relay import Relay
from kidglove.policy.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from kidglove import Result


def main(options: Namespace) -> int:
    command = _command(options)
    workspace = chosen_workspace(options.workspace)
    policy = Policy.discover(workspace, file=options.policy).merge(_policy_of_flags(options))
    with Sandbox(workspace, policy, keep_home=True) as box:
        relay = Relay(capture=options.json)
        result = relay.run(box, command)
        result = result._replace(denials=result.denials + box.close())
    if options.json:
        _print_json(result)
    for denial in result.denials:
        say(str(denial))
    if result.limit:
        say(_about_limit(result.limit, policy))
    return result.exit_code


def _command(options: Namespace) -> str | list[str]:
    argv: list[str] = options.argv[options.argv[:1] == ["--"] :]
    if options.script is not None:
        if argv:
            raise KidgloveError("give -c STRING or a command after --, not both")
        return str(options.script)
    if options.argv and not (argv and argv[0]):
        raise KidgloveError("the command after -- is empty: name a program")
    shell = os.environ.get("SHELL", "")
    return argv or [shell if shell.startswith(("/bin/", "/usr/")) and shell.endswith("sh") else "bash"]


def _policy_of_flags(options: Namespace) -> Policy:
    variables = [entry.partition("=") for entry in options.env or ()]
    return Policy(
        sandbox=options.sandbox,
        approval=options.ask_for_approval,
        backend=options.backend,
        env={
            "pass": [name for name, equals, _ in variables if not equals],
            "set": {name: value for name, equals, value in variables if equals},
        },
        filesystem={key: getattr(options, key) for key in ("read", "write", "hide", "git")},
        limits={key: getattr(options, key) for key in ("memory", "cpus", "pids", "disk", "timeout")},
    )


def _print_json(result: Result) -> None:
    fields = {name: getattr(result, name) for name in ("exit_code", "stdout", "stderr", "duration", "limit")}
    print(json.dumps(fields | {"denials": [denial._asdict() for denial in result.denials]}), flush=True)


def _about_limit(limit: str, policy: Policy) -> str:
    amount = getattr(policy.limits.or_defaults(), limit)
    if limit == "timeout":
        return f"the command timed out after {format_duration(amount)}. To allow more: --timeout"
    shown = amount if limit == "pids" else format_size(amount)
    fix = {"output": "`output` under [limits]", "disk": "--disk (and for /tmp, which is in memory, --memory)"}
    return f"the command hit the {limit} limit of {shown}. To allow more: {fix.get(limit, f'--{limit}')}"
