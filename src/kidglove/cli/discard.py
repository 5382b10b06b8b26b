"""`kidglove discard`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.storage.changes import change_actions


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove discard -C ~/project"
    parser.add_argument("id", nargs="?", metavar="ID", help="the change (default: the folder's latest)")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    say(f"discarded {change_actions.discard(chosen_workspace(options.workspace), options.id)}")
    return 0
