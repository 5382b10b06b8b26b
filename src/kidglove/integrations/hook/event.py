"""What Claude Code gives a PreToolUse hook, and what it takes back."""

import json
import os
from typing import Any, BinaryIO

from kidglove.errors import KidgloveError
from kidglove.record import Record
from kidglove.text import printable

ALLOW, ASK, DENY = "allow", "ask", "deny"
_EVENT = "PreToolUse"
_LARGEST = 64 << 20


class Event(Record):
    session: str
    cwd: str
    tool: str
    input: dict[str, Any]
    transcript: str  # may be empty
    is_subagent: bool

    def text(self, key: str, default: str | None = None) -> str:
        """One of the tool's arguments."""
        return _text(self.input, key, default)


class Decision(Record):
    verdict: str
    reason: str
    fix: str = ""
    input: dict[str, Any] | None = None  # replaces the tool's

    def reply(self) -> dict[str, object]:
        reason = f"kidglove: {self.reason}" + f". To allow it: {self.fix}" * bool(self.fix)
        output: dict[str, object] = {
            "hookEventName": _EVENT,
            "permissionDecision": self.verdict,
            "permissionDecisionReason": printable(reason),
        }
        return {"hookSpecificOutput": output if self.input is None else output | {"updatedInput": self.input}}


def read_event(stream: BinaryIO) -> Event:
    data = stream.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise KidgloveError("the tool call is over 64 MiB: send less at once")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or not isinstance(fields.get("tool_input"), dict):
        raise KidgloveError("the hook's input is not a tool call in JSON: see `kidglove hook --help`")
    if fields.get("hook_event_name") != _EVENT:
        raise KidgloveError(f"this hook is for {_EVENT} only: move it there in Claude Code's settings")
    event = Event(
        session=_text(fields, "session_id"),
        cwd=_text(fields, "cwd"),
        tool=_text(fields, "tool_name"),
        input=fields["tool_input"],
        transcript=_text(fields, "transcript_path", ""),
        is_subagent=bool(fields.get("agent_id")),
    )
    if not os.path.isabs(event.cwd):
        raise KidgloveError("the tool call's cwd must be an absolute path")
    return event


def _text(fields: dict[str, Any], key: str, default: str | None = None) -> str:
    value = fields.get(key)
    if value in (None, "") and default is not None:
        return default
    # JavaScript would turn half a surrogate pair into another character than Python does.
    if not isinstance(value, str) or not value or "\0" in value or value.encode(errors="replace").decode() != value:
        raise KidgloveError(f"the tool call's {key} must be valid text, and not empty")
    return value
