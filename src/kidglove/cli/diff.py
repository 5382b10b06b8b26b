"""`kidglove diff`."""

import os
import sys
from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.cli.withheld import Withheld
from kidglove.storage.changes import change_actions, display

_EXAMPLES = """It shows a pending change, and what sandboxes wrote to protected paths. When
piped, the output is a patch that `git apply` takes.

examples:
  kidglove diff --stat
  kidglove diff > change.patch"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("id", nargs="?", metavar="ID", help="the change (default: the folder's latest)")
    add_workspace_flag(parser)
    parser.add_argument("--stat", action="store_true", help="one line for each path")


def main(options: Namespace) -> int:
    is_patch = not options.stat and not os.isatty(1)
    workspace = chosen_workspace(options.workspace)
    withheld = [] if options.id else Withheld(workspace).sections(binary=is_patch)
    found = change_actions.Difference("", [], [], False)
    if not withheld or change_actions.has_pending(workspace):
        found = change_actions.difference(workspace, options.id, binary=is_patch)
    found.sections.extend(withheld)
    out = sys.stdout.buffer
    if is_patch:
        out.writelines(part for _, part, _ in found.sections)
    else:
        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        lines = (
            display.stat_lines(found.sections) if options.stat else display.patch_lines(found.sections, colour=colour)
        )
        out.writelines(f"{line}\n".encode(sys.stdout.encoding, "backslashreplace") for line in lines)
    out.flush()
    for path, part, summary in found.sections:
        if is_patch and not part:
            say(f"a patch cannot express {path!r}: {summary}")
    for line in found.left_out:
        say(f"left out {line}")
    if found.is_cut_off:
        say("the machine went down before this change was saved, so its files may be incomplete")
    return 0
