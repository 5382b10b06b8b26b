"""`kidglove discard`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.cli.withheld import Withheld
from kidglove.errors import KidgloveError
from kidglove.storage import workspace_store
from kidglove.storage.changes import change_actions
from kidglove.text import shell_word

_EXAMPLES = """With no word it drops the folder's latest change or, if there is none, all that is withheld there.

examples:
  kidglove discard -C ~/project
  kidglove discard .mcp.json"""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove discard [-C DIR] [ID | PATH...]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "words", nargs="*", metavar="PATH", help="a change, or a protected path that a sandbox wrote to"
    )
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    workspace, words = chosen_workspace(options.workspace), list(options.words)
    withheld = Withheld(workspace, words)
    if withheld.files and not withheld.other_words and (words or not change_actions.has_pending(workspace)):
        withheld.discard()
    elif len(words) > 1 or (words and not workspace_store.is_id(words[0].lower())):
        raise KidgloveError(
            f"{shell_word(withheld.other_words[0])} is neither a change nor withheld: see `kidglove diff --stat`"
        )
    else:
        say(f"discarded {change_actions.discard(workspace, words[0] if words else None)}")
    return 0
