"""The tool's arguments: as an API is told of them, and as a model fills them in. Pure."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from kidglove.approval.questions import Access
from kidglove.record import Record
from kidglove.text import printable

NAME = "bash"
_LONGEST_ARGUMENTS = 32 << 20
_LONGEST_NAME = 40


def _strings(description: str) -> dict[str, Any]:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_PLAIN: dict[str, dict[str, Any]] = {
    "command": {"type": "string", "description": "The bash command. Required, unless `restart` or `input` is set."},
    "input": {
        "type": "string",
        "description": "For a REPL, a pager or a question. With `command`, that runs on a terminal, and this is typed, "
        "even if it is empty. Alone, it is typed to that program. End a line with \\n; \\u0003 is Ctrl-C.",
    },
    "timeout": {"type": "number", "description": "Seconds after which the command is ended."},
    "restart": {"type": "boolean", "description": "First end the shell and its jobs, and start a fresh one."},
}
_ACCESS: dict[str, dict[str, Any]] = {
    "read": _strings("Ask to read these paths, which the sandbox refuses."),
    "write": _strings("Ask to write these paths, which the sandbox refuses."),
    "hosts": _strings("Ask to connect to these hosts, each HOST or HOST:PORT."),
    "git_commit": {"type": "boolean", "description": "Ask to write git's history, as `git add` and `git commit` do."},
    "unsandboxed": {"type": "boolean", "description": "Ask to run outside the sandbox. A last resort."},
    "reason": {"type": "string", "description": "Why the access is needed, in one sentence for the user."},
}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "string": ((str,), "a string"),
    "number": ((int, float, str), "a number of seconds"),
    "boolean": ((bool,), "true or false"),
    "array": ((list,), "a list of strings"),
}


class Arguments(Record):
    command: str | None
    timeout: float | str | None
    restart: bool
    access: Access | None
    input: str | None


def definition(api: str, description: str, *, may_ask: bool) -> dict[str, Any]:
    properties = copy.deepcopy(_PLAIN | _ACCESS if may_ask else _PLAIN)
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    named = {"name": NAME, "description": description}
    if api == "anthropic":
        return {**named, "input_schema": parameters}
    if api == "openai":
        return {"type": "function", **named, "parameters": parameters, "strict": False}
    if api == "openai-chat":
        return {"type": "function", "function": {**named, "parameters": parameters}}
    raise ValueError(f'api must be "anthropic", "openai" or "openai-chat", not {api!r}')


def parse(given: object) -> Arguments:
    """A ValueError is worded for the model. A null counts as left out."""
    if isinstance(given, str):
        given = _decoded(given)
    if not isinstance(given, Mapping):
        raise ValueError('the arguments must be an object, such as {"command": "ls"}')
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        _check(name, value)
    if values.get("input") == "" and values.get("restart") and not values.get("command"):
        del values["input"]
    if not values.keys() & {"command", "input"} and not values.get("restart"):
        raise ValueError("`command` is missing")
    asked = {name: tuple(value) if type(value) is list else value for name, value in values.items() if name in _ACCESS}
    access = Access(**asked) if any(value for name, value in asked.items() if name != "reason") else None  # type: ignore[arg-type]
    command, timeout, restart = values.get("command"), values.get("timeout"), values.get("restart", False)
    return Arguments(command, timeout, restart, access, values.get("input"))


def _decoded(text: str) -> object:
    if len(text) > _LONGEST_ARGUMENTS:
        raise ValueError(f"the arguments are longer than {_LONGEST_ARGUMENTS >> 20} MiB")
    try:
        return json.loads(text, strict=False)  # Models do leave raw newlines in strings.
    except RecursionError:
        raise ValueError("the arguments are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the arguments are not valid JSON: {error}") from None


def _check(name: object, value: Any) -> None:
    field = (_PLAIN | _ACCESS).get(str(name))
    if field is None:
        raise ValueError(
            f"there is no argument `{printable(str(name)[:_LONGEST_NAME])}`: the command goes in `command`"
        )
    types, wanted = _TYPES[field["type"]]
    if type(value) not in types or (type(value) is list and not all(isinstance(each, str) for each in value)):
        raise ValueError(f"`{name}` must be {wanted}")
