"""`kidglove log`."""

from __future__ import annotations

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterable
from string import Formatter

from kidglove import KidgloveError
from kidglove.cli.audit_records import Entry, Reader
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.host import audit
from kidglove.text import excerpt, printable, shell_word

_POLL = 0.2
_ENVELOPE = ("version", "time", "sandbox", "event")
# Any other field follows as NAME=VALUE, so nothing that a later kidglove adds is hidden.
_SENTENCES = {
    "start": "{mode} on {backend}",
    "command": "#{number} {argv}",
    "exit": "#{number} status {exit_code} after {duration} s",
    "decision": "{decision} {command}: {reason}",
    "answer": "{choice} to {command}",
    "denial": "{kind} {target}: {reason}. To allow it: {fix}",
    "connection": "{target}",
    "request": "{method} {target}{path}",
    "unreachable": "{target}: {reason}",
    "error": "{type} in the proxy, at {place}",
    "publish": "port {port} at 127.0.0.1:{host_port}",
    "flood": "{left_out} records were left out",
}
_FIELDS = {event: {name for _, name, _, _ in Formatter().parse(text) if name} for event, text in _SENTENCES.items()}


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "examples:\n  kidglove log -n 20\n  kidglove log --follow --json"
    add = parser.add_argument
    add_workspace_flag(parser)
    add("-n", dest="count", metavar="COUNT", help="only the last so many records (default: all)")
    add("-f", "--follow", action="store_true", help="keep showing new records, until interrupted")
    add("--json", action="store_true", help="print each record as one JSON object")


def main(options: Namespace) -> int:
    count = None if options.count is None else _count(options.count)
    workspace = chosen_workspace(options.workspace)
    with Reader(workspace) as reader:
        shown = _show(reader.unread() if count is None else deque(reader.unread(), count), reader, options.json)
        if not shown and count != 0:
            say(f"nothing has been logged for {printable(workspace)}")
        while options.follow:
            time.sleep(_POLL)
            _show(reader.unread(), reader, options.json)
    return 0


def describe(entry: Entry) -> str:
    """One line that is safe to print, whatever the record holds."""
    event = entry["event"]
    fields = {name: value for name, value in entry.items() if name not in _ENVELOPE}
    words = []
    if entry["version"] != audit.VERSION:
        words.append(f"(version {entry['version']})")  # in which a field may mean something else
    elif event in _SENTENCES and _FIELDS[event] <= fields.keys():
        words.append(_SENTENCES[event].format_map({name: _plain(fields.pop(name)) for name in _FIELDS[event]}))
        fields.pop("grant", None)  # The fix has said it.
    words += [f"{name}={_quoted(value)}" for name, value in fields.items() if _says_something(value)]
    return printable(f"{_local_time(entry.get('time'))} {entry.get('sandbox', '?')!s:8} {event:11} {' '.join(words)}")


def _show(entries: Iterable[Entry], reader: Reader, as_json: bool) -> int:
    shown = 0
    for entry in entries:
        line = json.dumps(entry, separators=(",", ":")) if as_json else describe(entry)
        sys.stdout.buffer.write(f"{line}\n".encode())
        shown += 1
    sys.stdout.buffer.flush()
    if reader.damaged:
        say(f"damaged lines in {printable(reader.path)}: {reader.damaged}")
        reader.damaged = 0
    return shown


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise KidgloveError(f"-n {excerpt(text)}: expected a number of records, such as 20")
    return int(text)


def _local_time(seconds: object) -> str:
    if isinstance(seconds, int | float) and 0 <= seconds < 1e11:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    return "????-??-?? ??:??:??"


def _says_something(value: object) -> bool:
    return value is not False and value not in (None, "", [])


def _plain(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(map(shell_word, value))
    return value if isinstance(value, str) else json.dumps(value)


def _quoted(value: object) -> str:
    return shell_word(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
