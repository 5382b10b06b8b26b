"""`kidglove run`."""

from __future__ import annotations

import json
import os
from argparse import REMAINDER, SUPPRESS

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.cli import say
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy
from kidglove.cli.relay import Relay
from kidglove.policy.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

    from kidglove import Result

_EXAMPLES = """examples:
  kidglove run -- make test
  kidglove run --git commit -c 'git commit -am "Fix the parser"'
  kidglove run --read ~/datasets --memory 2G --timeout 10m -- python train.py
  kidglove run --allow-host preset:pypi -- pip install requests
  kidglove run --profile claude -- claude
  kidglove run                        an interactive shell

exit status: the command's own; 128+N for signal N; 124 on timeout; 125 if kidglove
fails; 126 if the command cannot be executed; 127 if it is not found."""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove run [options] [-c STRING | -- COMMAND...]"
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("argv", nargs=REMAINDER, help=SUPPRESS)
    add("-c", dest="script", metavar="STRING", help="run this with bash")
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--publish", action="append", metavar="[HOST_PORT:]PORT", help="let the host reach a server inside")
    add("--setup", action="append", metavar="CMD", help="run this first, with the hosts of network.setup open")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    command = _command(options)
    ports = [_ports(text) for text in options.publish or ()]
    workspace, policy = workspace_and_policy(options)
    with Sandbox(workspace, policy, keep_home=True) as box:
        for port, host_port in ports:
            bound = box.publish(port, host_port)
            if host_port == 0:
                say(f"port {port} is published at 127.0.0.1:{bound}")
        result = _run_phases(box, options.setup or [], command, capture=options.json)
        result = result._replace(denials=result.denials + box.close())
    if options.json:
        _print_json(result)
    for denial in result.denials:
        say(str(denial))
    if result.limit:
        say(_about_limit(result.limit, policy))
    return result.exit_code


def _run_phases(box: Sandbox, setup: list[str], command: str | list[str], *, capture: bool) -> Result:
    denials = []
    for script in setup:
        # Standard input and output are the command's alone.
        process = box.start(script, setup=True, merge_stderr=True, stdout=2)
        process.close_stdin()
        result = process.wait()
        denials += result.denials
        if result.exit_code:
            say(f"--setup failed with status {result.exit_code}, so the command was not run")
            return result._replace(denials=denials)
    result = Relay(capture=capture).run(box, command)
    return result._replace(denials=denials + result.denials)


def _ports(text: str) -> tuple[int, int]:
    numbers = [int(part) if part.isascii() and part.isdigit() and len(part) <= 5 else -1 for part in text.split(":")]
    if len(numbers) > 2 or numbers[-1] == 0 or not all(0 <= number <= 65535 for number in numbers):
        raise KidgloveError(f"--publish {text}: write PORT or HOST_PORT:PORT, from 1 to 65535")
    return numbers[-1], numbers[0]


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
