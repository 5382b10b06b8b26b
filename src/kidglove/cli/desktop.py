"""`kidglove desktop`."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from typing import Any

from kidglove import Desktop, KidgloveError, Sandbox
from kidglove.cli.output import say
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy
from kidglove.cli.prompt import Prompt
from kidglove.cli.running import say_what_is_pending
from kidglove.integrations.desktop import view_addresses
from kidglove.sandbox.sandbox import runtime_of
from kidglove.text import printable

_LONGEST_LINE = 1 << 20
_EXAMPLES = """examples:
  kidglove desktop --allow-host example.com --url https://example.com
  kidglove desktop --review -- libreoffice report.odt
  kidglove desktop --list

On a terminal it runs until Ctrl-C. Otherwise each line of its input is a model's tool call as
JSON, each line of its output is the result to send back, and it ends with its input."""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove desktop [options] [-- COMMAND...]"
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("argv", nargs=REMAINDER, help=SUPPRESS)
    add("--url", metavar="URL", help="open this in Chromium")
    add("--size", metavar="WIDTHxHEIGHT", default="1280x800", help="of the screen (default: 1280x800)")
    add("--port", metavar="N", type=int, default=0, help="of the live view (default: a free one)")
    add("--record", metavar="FILE", help="write each action and its screenshot to this new HTML page")
    add("--review", action="store_true", help="keep its changes in a layer, for `kidglove diff`, `apply` or `discard`")
    add("--list", action="store_true", help="print the address of each running desktop's live view, and exit")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    if options.list:
        for line in view_addresses.announced():
            print(printable(line))
        return 0
    if not (size := re.fullmatch(r"([0-9]{1,5})[xX]([0-9]{1,5})", options.size)):
        raise KidgloveError(f"--size {options.size}: write WIDTHxHEIGHT, such as 1280x800")
    workspace, policy = workspace_and_policy(options)
    review: Any = False
    if options.review or policy.review:
        from kidglove.storage.changes.pending import Pending

        review = Pending.open(workspace)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    box = Sandbox(workspace, policy, review=review, keep_home=True, approver=Prompt(workspace))
    try:
        with Desktop(box, size=(int(size[1]), int(size[2])), record=options.record) as desktop:
            try:
                _open(box, desktop, options)
            except (ValueError, KidgloveError):
                desktop._recording.discard()  # or it would be in the way of the next try
                raise
            while os.isatty(0):
                signal.pause()
            _answer_calls(desktop)
    except ValueError as error:
        raise KidgloveError(str(error)) from None
    finally:
        for denial in box.close():
            say(str(denial))
        say_what_is_pending(runtime_of(box).changed_paths)
    return 0


def _open(box: Sandbox, desktop: Desktop, options: Namespace) -> None:
    url = desktop.view(options.port)
    view_addresses.announce(box, url)
    # Standard error may be a log, or be read by the agent.
    say(f"the live view is at {url}" if os.isatty(2) else "`kidglove desktop --list` prints the live view's address")
    if options.url is not None:
        desktop.browse(options.url)
    if argv := options.argv[options.argv[:1] == ["--"] :]:
        try:
            result = desktop.launch(argv).wait(0.5)
        except TimeoutError:
            return
        if result.exit_code:
            why = "\n".join([result.stderr.strip(), *map(str, result.denials)]).strip()
            raise KidgloveError(f"{argv[0]} ended with status {result.exit_code}: {why}")


def _answer_calls(desktop: Desktop) -> None:
    while line := sys.stdin.buffer.readline(_LONGEST_LINE + 1):
        if len(line) > _LONGEST_LINE:
            raise KidgloveError("a line of input is over 1 MiB: send one tool call on each line")
        if line.strip():
            print(json.dumps(_answer(desktop, line)), flush=True)


def _answer(desktop: Desktop, line: bytes) -> dict[str, Any]:
    try:
        call = json.loads(line)
    except (ValueError, RecursionError):
        return {"type": "error", "message": "that line is not JSON in UTF-8: send one tool call on each line"}
    try:
        return desktop.call(call)
    except (ValueError, KidgloveError) as error:
        return {"type": "error", "message": str(error)}
