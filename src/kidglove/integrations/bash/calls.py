"""Tool calls and their results, in the shapes of the Anthropic and OpenAI APIs. Neither SDK is imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kidglove.errors import PolicyError
from kidglove.integrations.bash import schema, wording
from kidglove.text import printable

if TYPE_CHECKING:
    from kidglove.integrations.bash.tool import BashTool

_BAD_USAGE = 2  # as bash's own builtins have it
_MOST_COMMANDS = 100
_LONGEST_NAME = 64


def answer(tool: BashTool, call: object) -> dict[str, Any]:
    """What a model can get wrong goes back to it. What only the caller can get wrong is raised."""
    kind = _field(call, "type")
    if kind == "tool_use":
        identity = _identity(call, "id")
        text, is_error = _perform(tool, _field(call, "name"), _field(call, "input"))
        return {"type": "tool_result", "tool_use_id": identity, "content": text, "is_error": is_error}
    if kind == "function_call":
        identity = _identity(call, "call_id")
        text, _ = _perform(tool, _field(call, "name"), _field(call, "arguments"))
        return {"type": "function_call_output", "call_id": identity, "output": text}
    if kind == "function":
        identity, function = _identity(call, "id"), _field(call, "function")
        text, _ = _perform(tool, _field(function, "name"), _field(function, "arguments"))
        return {"role": "tool", "tool_call_id": identity, "content": text}
    if kind == "shell_call":
        return {"type": "shell_call_output", "call_id": _identity(call, "call_id"), **_shell_call(tool, call)}
    raise ValueError("expected one tool call, whose type is tool_use, function_call, function or shell_call")


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _identity(call: object, name: str) -> str:
    identity = _field(call, name)
    if not isinstance(identity, str):
        raise ValueError(f"the tool call has no {name}: pass it as the API gave it")
    return identity


def _perform(tool: BashTool, name: object, given: object) -> tuple[str, bool]:
    """The text, and whether the call failed. A command that ran to its end did not, whatever its status."""
    try:
        if name != schema.NAME:
            raise ValueError(f"there is no tool `{printable(str(name)[:_LONGEST_NAME])}`: this one is `{schema.NAME}`")
        arguments = schema.parse(given)
        if arguments.timeout is not None:
            tool._seconds(arguments.timeout)  # before a restart can have any effect
        lines = []
        if arguments.restart:
            tool.restart()
            lines.append(f"[{wording.RESTARTED}]")
            if not arguments.command:
                return lines[0], False
        result = tool.run(arguments.command or "", timeout=arguments.timeout, access=arguments.access)
    except (ValueError, PolicyError) as error:
        return _complaint(error), True
    was_stopped = result.limit is not None or any(denial.kind == "command" for denial in result.denials)
    return "\n".join([*lines, tool.describe(result)]), was_stopped


def _shell_call(tool: BashTool, call: object) -> dict[str, Any]:
    action = _field(call, "action")
    commands, milliseconds, most = (_field(action, name) for name in ("commands", "timeout_ms", "max_output_length"))
    try:
        if not isinstance(commands, list) or not commands or not all(isinstance(each, str) for each in commands):
            raise ValueError("`commands` must be a list of strings")
        if len(commands) > _MOST_COMMANDS:
            raise ValueError(f"one call takes at most {_MOST_COMMANDS} commands")
        for name, value in (("timeout_ms", milliseconds), ("max_output_length", most)):
            if value is not None and not (type(value) is int and 0 < value < 2**53):
                raise ValueError(f"`{name}` must be a whole number, more than zero")
    except ValueError as error:
        return {"output": [_failed(error)]}
    output = [_shell_command(tool, each, milliseconds and milliseconds / 1000, most) for each in commands]
    return {"output": output} | ({"max_output_length": most} if most else {})


def _shell_command(tool: BashTool, command: str, timeout: float | None, most: int | None) -> dict[str, Any]:
    try:
        result = tool._run(command, timeout, None, most)
    except ValueError as error:
        return _failed(error)
    outcome = {"type": "timeout"} if result.limit == "timeout" else {"type": "exit", "exit_code": result.exit_code}
    remarks = wording.remarks(result, may_ask=False)  # This shape has no field to ask with.
    return {"stdout": wording.plain(result.stdout), "stderr": "\n".join(remarks), "outcome": outcome}


def _failed(error: ValueError) -> dict[str, Any]:
    return {"stdout": "", "stderr": _complaint(error), "outcome": {"type": "exit", "exit_code": _BAD_USAGE}}


def _complaint(error: Exception) -> str:
    return f"[Nothing was run: {error}]"
