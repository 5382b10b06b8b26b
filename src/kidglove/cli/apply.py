"""`kidglove apply`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.storage.changes import change_actions, change_store

_EXAMPLES = """Without ID it takes the folder's latest change. Write ./NAME for a path that looks like an ID.

examples:
  kidglove apply
  kidglove apply src README.md"""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove apply [-C DIR] [ID] [PATH...]"
    parser.epilog = _EXAMPLES
    parser.add_argument("words", nargs="*", metavar="PATH", help="apply only this, relative to the workspace")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    paths = list(options.words)
    id = paths.pop(0) if paths and change_store.is_id(paths[0].lower()) else None
    done = change_actions.apply_and_report(chosen_workspace(options.workspace), id, paths)
    for line in done.left_out:
        say(f"left out {line}")
    if done.count:
        say(f"applied {done.count:,} path{'s' * (done.count != 1)} of {done.id}; `kidglove undo` reverts that")
    else:
        say("there was nothing to apply")
    if done.is_still_pending:
        say(f"the rest of {done.id} is still pending; `kidglove discard` drops it")
    return 0
