"""`kidglove check`."""

from __future__ import annotations

import json
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.approval import grants
from kidglove.approval.judge import judge
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy

_EXAMPLES = """examples:
  kidglove check -c 'git status && git push'
  kidglove check --ask-for-approval untrusted --json -- find . -delete

Nothing is run. exit status: 0 whatever the decision; 125 if kidglove fails."""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove check [options] (-c STRING | -- COMMAND...)"
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("argv", nargs=REMAINDER, help=SUPPRESS)
    add("-c", dest="script", metavar="STRING", help="check this bash text")
    add("--json", action="store_true", help="print the decision and the reason as one JSON object")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    command = _command(options)
    workspace, policy = workspace_and_policy(options)
    verdict = judge(command, policy, workspace=workspace, remembered=grants.load_saved(workspace).commands)
    if options.json:
        print(json.dumps({"decision": verdict.decision, "reason": verdict.reason}))
    else:
        print(f"{verdict.decision}: {verdict.reason}")
        if verdict.fix:
            print(f"To allow it: {verdict.fix}")
    return 0


def _command(options: Namespace) -> str | list[str]:
    argv: list[str] = options.argv[options.argv[:1] == ["--"] :]
    if options.script is None:
        if not (argv and argv[0]):
            raise KidgloveError("name the command to check, with -c STRING or after --")
        return argv
    if argv:
        raise KidgloveError("give -c STRING or a command after --, not both")
    return str(options.script)
