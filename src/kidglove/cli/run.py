"""`kidglove run`."""

from __future__ import annotations

import sys

from kidglove import KidgloveError, Sandbox
from kidglove.cli import say
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy
from kidglove.cli.prompt import Prompt
from kidglove.cli.relay import Relay
from kidglove.cli.running import add_command_flags, chosen_command, publish, published_ports, report, run_phases
from kidglove.sandbox.local.invocation import access_after
from kidglove.sandbox.results import OwnShell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from typing import Any

    from kidglove import Result

_ANY_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")  # An image may lack the host's.

_EXAMPLES = """examples:
  kidglove run -- make test
  kidglove run --git commit -c 'git commit -am "Fix the parser"'
  kidglove run --read ~/datasets --memory 2G --timeout 10m -- python train.py
  kidglove run --allow-host preset:pypi -- pip install requests
  kidglove run --review -- ./refactor.sh
  kidglove run --profile claude -- claude
  kidglove run                        an interactive shell

exit status: the command's own; 128+N for signal N; 124 on timeout; 125 if kidglove
fails; 126 if the command is refused or cannot be executed; 127 if it is not found."""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove run [options] [-c STRING | -- COMMAND...]"
    parser.epilog = _EXAMPLES
    add_command_flags(parser)
    add = parser.add_argument
    add("--review", action="store_true", help="keep its changes in a layer, for `kidglove diff`, `apply` or `discard`")
    add("--name", metavar="NAME", help="keep the sandbox running under this name, for `kidglove exec`")
    add("--idle", metavar="TIME", help="with --name: end it after this long without a command (default: 30m)")
    add("--publish", action="append", metavar="[HOST_PORT:]PORT", help="let the host reach a server inside")
    add("--setup", action="append", metavar="CMD", help="run this first, with the hosts of network.setup open")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    if sys.platform != "linux" and (options.review or options.name is not None):
        raise KidgloveError("--review and --name need Linux")
    if options.name is not None:
        if options.review:
            raise KidgloveError("a change cannot be reviewed while a sandbox works on it: drop --name or --review")
        from kidglove.cli import named_run

        return named_run.main(options)
    if options.idle is not None:
        raise KidgloveError("--idle is for a sandbox that outlives its command: add --name NAME")
    command = chosen_command(options)
    ports = [published_ports(text) for text in options.publish or ()]
    workspace, policy = workspace_and_policy(options)
    if policy.image and sys.platform == "linux":
        from kidglove.storage.images.image_store import find

        find(policy.image, progress=True)
        if options.script is None and not options.argv and isinstance(command, list):
            command[:] = _ANY_SHELL
    review: Any = False
    if options.review:
        from kidglove.storage.changes.pending import Pending

        review = Pending.open(workspace)
    prompt = Prompt(workspace)
    with Sandbox(options.workspace or workspace, policy, review=review, keep_home=True, approver=prompt) as box:
        if warning := box._handle.runtime.backend.warning:
            say(warning)
        publish(box, ports)
        result = run_phases(
            box, options.setup or [], lambda: _run_and_offer(box, prompt, command, capture=options.json)
        )
        result = result._replace(denials=result.denials + box.close())
    if count := box._handle.runtime.changed_paths:
        say(f"{count} changed path{'s' * (count > 1)} to review: `kidglove diff`, then `apply` or `discard`")
    return report(result, policy, as_json=options.json)


def _run_and_offer(box: Sandbox, prompt: Prompt, command: str | list[str], *, capture: bool) -> Result:
    prompt.relay = Relay(capture=capture)
    result, access = prompt.relay.run(box, command), None
    while not isinstance(command, OwnShell) and (access := access_after(result, box, access)):
        prompt.relay = Relay(capture=capture)
        again = prompt.relay.run(box, command, access)
        if any(denial.kind == "command" for denial in again.denials):
            break
        result = again
    return result
