"""`kidglove hook`. `cli/__init__.py` turns each of its failures into a block."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.policy_flags import add_policy_flags, policy_of_flags, workspace_and_policy
from kidglove.integrations.hook import claude
from kidglove.sandbox.named.starting import parse_idle

_EXAMPLES = """examples:
  kidglove hook claude --settings                  print the entry for Claude Code's settings.json
  kidglove hook claude --settings --git commit     the same, with policy flags

Without --settings it reads one PreToolUse event. Exit status 2 blocks the tool call."""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("agent", choices=["claude"], help="the agent whose hook this is")
    add("--settings", action="store_true", help="print the settings.json entry that installs this hook")
    add("--idle", metavar="TIME", help="end a conversation's sandbox after this long unused (default: 30m)")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    idle = parse_idle(options.idle)
    if options.settings:
        policy_of_flags(options)  # A mistake is better found now than by every tool call.
        print(json.dumps(claude.settings([word for word in sys.argv[1:] if word != "--settings"]), indent=2))
        return 0
    if os.isatty(0):
        raise KidgloveError("Claude Code runs this command. To install it: kidglove hook claude --settings")
    event = claude.read_event(sys.stdin.buffer)
    # Hooks start in the agent's current folder, which must decide neither the workspace nor a relative path.
    project = os.environ.get("CLAUDE_PROJECT_DIR", "")
    if not os.path.isabs(project):
        raise KidgloveError("$CLAUDE_PROJECT_DIR does not name the project: update Claude Code")
    os.chdir(project)
    if reply := claude.decide(event, *workspace_and_policy(options), idle):
        print(json.dumps(reply))
    return 0
