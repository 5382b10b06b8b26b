"""What a cell gave. All of it came from the sandbox: it is data to show with care, and never to trust."""

import base64
import json
from typing import Any

from kidglove.record import Record
from kidglove.sandbox.results import Denial

Message = dict[str, Any]


class ExecutionResult(Record):
    """A cell's last value, or something that it displayed, in each format that it has."""

    is_main: bool  # the last value
    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    svg: str | None = None
    png: bytes | None = None
    jpeg: bytes | None = None
    json: Any = None
    data: dict[str, Any] | None = None  # a data frame's columns
    chart: dict[str, Any] | None = None  # the numbers behind a plot


class ExecutionError(Record):
    """An exception, or one of kidglove's own: "Timeout", "KernelDied" or "Refused"."""

    name: str
    value: str
    traceback: str = ""


class Output(Record):
    """One piece of news, as it comes."""

    kind: str  # "stdout", "stderr", "result" or "error"
    text: str
    result: ExecutionResult | None = None
    error: ExecutionError | None = None


class Execution(Record):
    stdout: str
    stderr: str
    results: list[ExecutionResult]
    error: ExecutionError | None
    limit: str | None  # as a Result's
    denials: list[Denial]

    @property
    def text(self) -> str | None:
        """The last value."""
        return next((each.text for each in self.results if each.is_main), None)


def parsed(line: bytes) -> Message:
    """ValueError if it is no message."""
    try:
        message = json.loads(line)
    except RecursionError:
        raise ValueError from None
    if not (isinstance(message, dict) and isinstance(message.get("type"), str)):
        raise ValueError
    return message


def output_of(message: Message) -> Output | None:
    """A field of the wrong type counts as absent."""
    match kind := message["type"]:
        case "stdout" | "stderr":
            return Output(kind, _text(message, "text") or "")
        case "error":
            return failure(ExecutionError(*(_text(message, name) or "" for name in ExecutionError._fields)))
        case "result":
            result = _result(_table(message, "formats") or {}, is_main=message.get("is_main") is True)
            return Output(kind, result.text or "", result)
    return None


def failure(error: ExecutionError) -> Output:
    return Output("error", error.traceback or f"{error.name}: {error.value}", error=error)


def _result(formats: Message, *, is_main: bool) -> ExecutionResult:
    return ExecutionResult(
        is_main,
        text=_text(formats, "text/plain"),
        html=_text(formats, "text/html"),
        markdown=_text(formats, "text/markdown"),
        latex=_text(formats, "text/latex"),
        svg=_text(formats, "image/svg+xml"),
        png=_bytes(formats, "image/png"),
        jpeg=_bytes(formats, "image/jpeg"),
        json=formats.get("application/json"),
        data=_table(formats, "kidglove/data"),
        chart=_table(formats, "kidglove/chart"),
    )


def _text(fields: Message, name: str) -> str | None:
    value = fields.get(name)
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _table(fields: Message, name: str) -> Message | None:
    return value if isinstance(value := fields.get(name), dict) else None


def _bytes(fields: Message, name: str) -> bytes | None:
    try:
        return base64.b64decode(_text(fields, name) or "") or None
    except ValueError:
        return None
