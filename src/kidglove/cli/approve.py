"""`kidglove approve`."""

import os
import socket
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from kidglove import KidgloveError, Question
from kidglove.approval import approval_socket, grants
from kidglove.cli.dialogue import converse
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.text import printable

_EXAMPLES = """It waits until Ctrl-C, and meanwhile takes the questions of all your sandboxes.

examples:
  kidglove approve
  kidglove approve --saved"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--saved", action="store_true", help='list what was answered "always" in this project')
    actions.add_argument("--forget", action="store_true", help="drop those answers")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    if options.forget:
        say(
            "forgot the saved answers"
            if grants.forget_saved(chosen_workspace(options.workspace))
            else "nothing was saved"
        )
    elif options.saved:
        answers = grants.load_saved(chosen_workspace(options.workspace))
        for entry in (*answers.commands, *grants.as_flags(answers)):
            print(printable(entry))
    elif not os.isatty(0):
        raise KidgloveError("approve takes a person's answers, so it needs a terminal")
    else:
        with approval_socket.listening() as listener:
            say("waiting for questions; Ctrl-C ends this")
            while True:
                with listener.accept()[0] as line, suppress(ConnectionError, ValueError):  # The asker may give up.
                    _answer(line)
    return 0


def _answer(line: socket.socket) -> None:
    asked = approval_socket.receive(line)
    heading = printable(asked["workspace"] or "a throwaway sandbox")
    answer = converse(0, Question(**asked["question"]), heading=heading, withdrawn=line.fileno())
    if answer:
        approval_socket.send(line, answer._asdict())
