"""`kidglove undo`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.storage.changes import change_actions


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove apply && kidglove undo"
    parser.add_argument("id", nargs="?", metavar="ID", help="the change (default: the one applied last)")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    id = change_actions.undo(chosen_workspace(options.workspace), options.id)
    say(f"reverted the last apply of {id}, which is pending again")
    return 0
