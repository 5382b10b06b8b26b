"""The tool `run_code`: a cell's outcome, as text and pictures of a size that suits a model."""

import base64

from mcp import types

from kidglove.errors import KidgloveError
from kidglove.integrations.mcp.calls import Call
from kidglove.integrations.mcp.definitions import RunCode
from kidglove.sandbox.interpreter import Execution
from kidglove.sandbox.sandbox import Sandbox

_LONGEST_TEXT = 30_000
_MOST_PICTURES = 8
_LARGEST_PICTURE = 3 << 20


def run_cell(box: Sandbox, asked: RunCode, call: Call) -> types.CallToolResult:
    try:
        execution = box.run_code(asked.code, timeout=asked.timeout)
    except (KidgloveError, OSError, ValueError) as error:
        return types.CallToolResult(content=[_text([str(error), *call.remarks])], is_error=True)
    pictures = [
        (kind, data)
        for result in execution.results
        for kind, data in [("image/png", result.png) if result.png else ("image/jpeg", result.jpeg)]
        if data
    ]
    shown = [
        types.ImageContent(data=base64.b64encode(data).decode(), mime_type=kind)
        for kind, data in pictures[:_MOST_PICTURES]
        if len(data) <= _LARGEST_PICTURE
    ]
    notes = [f"[{len(pictures) - len(shown)} pictures were left out: show fewer, or smaller]"] * (
        len(shown) < len(pictures)
    )
    text = _text([*_parts(execution), *notes, *dict.fromkeys(call.remarks)])
    return types.CallToolResult(content=[text, *shown], is_error=execution.error is not None)


def _parts(execution: Execution) -> list[str]:
    parts = [execution.stdout, execution.stderr, *(result.text or "" for result in execution.results)]
    if error := execution.error:
        summary = f"{error.name}: {error.value}"
        parts += [error.traceback, "" if summary in error.traceback else summary]
    if not (error and error.name == "Refused"):  # which has said why
        parts += map(str, execution.denials)
    return parts + [f"[it reached the {execution.limit} limit]"] * bool(execution.limit)


def _text(parts: list[str]) -> types.TextContent:
    text, half = "\n".join(part.rstrip("\n") for part in parts if part) or "(no output)", _LONGEST_TEXT // 2
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:half]}\n[{len(text) - _LONGEST_TEXT:,} characters were left out]\n{text[-half:]}"
    return types.TextContent(text=text.encode(errors="replace").decode())
