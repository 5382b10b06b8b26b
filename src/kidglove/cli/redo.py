"""`kidglove redo`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.cli.undo import add_force_flag, report
from kidglove.storage.undo import actions


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove redo"
    add_workspace_flag(parser)
    add_force_flag(parser)


def main(options: Namespace) -> int:
    workspace = chosen_workspace(options.workspace)
    report(actions.redo(workspace, force=options.force), workspace, "took back the undo", "undo")
    return 0
