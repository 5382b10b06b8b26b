"""`kidglove apply`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.cli.withheld import Withheld
from kidglove.errors import KidgloveError
from kidglove.storage import workspace_store
from kidglove.storage.changes import change_actions
from kidglove.text import shell_word

_EXAMPLES = """Without ID it takes the folder's latest change. Write ./NAME for a path that looks like an ID.
What a sandbox wrote to a protected path is applied only when you name it.

examples:
  kidglove apply
  kidglove apply src README.md
  kidglove apply .vscode/settings.json"""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove apply [-C DIR] [ID] [PATH...]"
    parser.epilog = _EXAMPLES
    parser.add_argument("words", nargs="*", metavar="PATH", help="apply only this, relative to the workspace")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    paths = list(options.words)
    id = paths.pop(0) if paths and workspace_store.is_id(paths[0].lower()) else None
    workspace = chosen_workspace(options.workspace)
    if id is None and ((withheld := Withheld(workspace, paths)).files or Withheld(workspace).files):
        is_pending = change_actions.has_pending(workspace)
        if not (paths or is_pending):
            raise withheld.refuse_to_accept_all()
        if withheld.other_words and not is_pending:
            raise KidgloveError(
                f"nothing is withheld at {shell_word(withheld.other_words[0])}: see `kidglove diff --stat`"
            )
        if paths:
            withheld.accept()
            if not is_pending or not withheld.other_words:
                return 0
            paths = withheld.other_words
    done = change_actions.apply_and_report(workspace, id, paths)
    for line in done.left_out:
        say(f"left out {line}")
    if done.count:
        say(f"applied {done.count:,} path{'s' * (done.count != 1)} of {done.id}; `kidglove undo` reverts that")
    else:
        say("there was nothing to apply")
    if done.is_still_pending:
        say(f"the rest of {done.id} is still pending; `kidglove discard` drops it")
    return 0
