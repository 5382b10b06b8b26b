"""`kidglove ps`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from kidglove import KidgloveError
from kidglove.cli.output import print_table, say
from kidglove.policy.units import format_duration
from kidglove.sandbox.named import directory
from kidglove.sandbox.named.handle import NamedHandle
from kidglove.text import printable

_TIMEOUT = 2.0
_FIELDS = ("workspace", "sandbox", "pid", "started", "commands", "expires_in")


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove ps --server http://127.0.0.1:8700 --json"
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    parser.add_argument("--server", metavar="URL", help="list those of `kidglove serve`, with KIDGLOVE_API_KEY")


def main(options: Namespace) -> int:
    if options.server is not None:
        return _list_served(options)
    found = list(filter(None, map(_describe, directory.names())))
    if options.json:
        print(json.dumps(found))
        return 0
    rows = [("NAME", "MODE", "COMMANDS", "EXPIRES", "WORKSPACE")]
    for each in found:
        expires = "-" if each["expires_in"] is None else format_duration(round(each["expires_in"]))
        rows.append((each["name"], each["sandbox"], str(each["commands"]), expires, printable(each["workspace"])))
    print_table(rows)
    return 0


def _list_served(options: Namespace) -> int:
    from kidglove.cli import served_sandboxes

    found = served_sandboxes.sandboxes(options.server)
    if options.json:
        print(json.dumps(found))
        return 0
    rows = [("ID", "TEMPLATE", "STATE", "STARTED", "ENDS")]
    for each in found:
        started, ends = (printable(each[name][:19]) + "Z" for name in ("startedAt", "endAt"))
        identity, template, state = (printable(each[name]) for name in ("sandboxID", "templateID", "state"))
        rows.append((identity, template, state, started, ends if state == "running" else "-"))
    print_table(rows)
    return 0


def _describe(name: str) -> dict[str, Any] | None:
    try:
        if box := NamedHandle.find(name, _TIMEOUT):
            box.close()
            return {"name": name} | {field: box.facts[field] for field in _FIELDS}
        if stale := directory.Claim.take(name):
            stale.give_up()
    except KidgloveError as error:
        say(str(error))
    return None
