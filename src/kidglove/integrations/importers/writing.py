"""From a draft to TOML. Text from a source is only ever an escaped string, or part of a one-line comment."""

from __future__ import annotations

import textwrap

from kidglove.integrations.importers.draft import Draft
from kidglove.text import printable

_NEUTRAL_VALUES = {"PATH": "/usr/local/bin:/usr/bin:/bin"}  # an empty PATH would mean the current folder
_WIDTH = 118


def render(draft: Draft, tool: str) -> str:
    lines = [f"# Imported from {tool} settings, for the project at {printable(draft.site.project)}"]
    if notes := draft.notes():
        lines += ["#", "# Not carried over as it was:"]
    for note in notes:
        lines += textwrap.wrap(
            printable(note), _WIDTH, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False
        )
    lines += ["", "version = 1", f"sandbox = {_value(draft.sandbox)}", f"approval = {_value(draft.approval)}"]
    tables: dict[str, dict[str, object]] = {
        "env": {"pass": draft.passed, "set": {name: _NEUTRAL_VALUES.get(name, "") for name in draft.blanked}},
        "filesystem": {"read": [*draft.read], "write": [*draft.write], "hide": draft.hide, "protect": draft.protect},
        "network": {"allow": draft.hosts, "deny": draft.denied_hosts},
        **{f"credentials.{name}": {"hosts": hosts} for name, hosts in draft.credentials.items()},
        "commands": dict(draft.commands),
    }
    for name, table in tables.items():
        if stated := [_line(key, value) for key, value in table.items() if value]:
            lines += ["", f"[{name}]", *stated]
    return "\n".join(lines) + "\n"


def _line(key: str, value: object) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}.{name} = {_value(each)}" for name, each in value.items())
    line = f"{key} = {_value(value)}"
    if len(line) <= _WIDTH or not isinstance(value, list):
        return line
    return "\n".join([f"{key} = [", *(f"  {entry}," for entry in dict.fromkeys(map(_value, value))), "]"])


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(dict.fromkeys(map(_value, value)))}]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_value(each)}" for key, each in value.items()) + " }"
    return '"' + "".join(map(_escaped, str(value))) + '"'


def _escaped(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    return character if character.isprintable() else f"\\U{ord(character):08X}"
