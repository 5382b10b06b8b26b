"""`kidglove history`."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from itertools import islice

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.errors import KidgloveError
from kidglove.storage.undo import actions, showing
from kidglove.text import excerpt, printable

_LONGEST_COMMAND = 76


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "examples:\n  kidglove history -n 5\n  kidglove history --json"
    add_workspace_flag(parser)
    parser.add_argument("-n", dest="count", metavar="COUNT", help="only the latest so many steps (default: all)")
    parser.add_argument("--json", action="store_true", help="print each step as one JSON object")


def main(options: Namespace) -> int:
    workspace, count = chosen_workspace(options.workspace), options.count
    if count is not None and not (count.isascii() and count.isdigit() and len(count) <= 9):
        raise KidgloveError(f"-n {excerpt(count)}: expected a number of steps, such as 20")
    found = list(islice(actions.history(workspace), count and int(count)))
    for step in found:
        text = json.dumps(step._asdict()) if options.json else _lines(step)
        sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
    if not found and not next(actions.history(workspace), None):
        hint = actions.where_to_look(workspace)
        say(f"no steps are kept for {printable(workspace)}" + f": {hint}" * ("-C" in hint))
    return 0


def _lines(step: actions.HistoryEntry) -> str:
    command = " ".join(step.command.split())
    command = command if len(command) <= _LONGEST_COMMAND else f"{command[: _LONGEST_COMMAND - 3]}..."
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(step.time))
    head = f"{step.id}  {when}  {'(undone) ' * step.is_undone}{printable(command)}"
    return f"{head}\n          {printable(showing.summary(step))}"
