"""`kidglove exec`."""

from __future__ import annotations

from argparse import SUPPRESS

from kidglove import KidgloveError
from kidglove.cli.aftermath import Aftermath
from kidglove.cli.prompt import Prompt
from kidglove.cli.running import add_command_flags, chosen_command, report, run_phases
from kidglove.sandbox.named.handle import NamedHandle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


_USAGE = "kidglove exec NAME [--json] [-c STRING | -- COMMAND...]"
_EXAMPLES = """examples:
  kidglove run --name dev -c 'python3 -m http.server 8000 >/tmp/log 2>&1 &'
  kidglove exec dev -- cat /tmp/log
  kidglove exec dev                   an interactive shell

The exit status is as for `kidglove run`."""


def configure(parser: ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.epilog = _EXAMPLES
    add_command_flags(parser)
    parser.add_argument("--ticket", help=SUPPRESS)  # written by `kidglove hook`
    parser.set_defaults(parse_more=parser.parse_args)


def main(options: Namespace) -> int:
    # Parsing stopped at the name, and flags may stand on either side of it.
    if not options.argv or options.argv[0] == "--":
        raise KidgloveError(f"name the sandbox: {_USAGE}")
    name = options.argv[0]
    options = options.parse_more(options.argv[1:], options)
    command = chosen_command(options)
    box = NamedHandle.open(name)
    box.ticket = options.ticket
    return run_in(box, [], command, as_json=options.json)


def run_in(box: NamedHandle, setup: list[str], command: str | list[str], *, as_json: bool) -> int:
    box.transport.approver = prompt = Prompt(box.workspace)
    aftermath = Aftermath(box.workspace, box.facts["pid"])
    result = run_phases(box, prompt, setup, command, capture=as_json)
    aftermath.tell()
    if not (as_json or result.denials or result.limit):
        return result.exit_code
    from kidglove import Policy

    return report(result, Policy(limits=box.facts["limits"]), as_json=as_json)
