"""A model's tool call, and the result to send back, in the shapes of Anthropic's and OpenAI's APIs. No I/O."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from kidglove.integrations.desktop import actions
from kidglove.integrations.desktop.actions import Action

_TOOLSET = "computer_toolset_20260801"
_SINGLE_TOOLS = ("computer_20251124", "computer_20250124", "computer_20241022")
_LARGEST_BATCH = 100


def definition(api: str, size: tuple[int, int]) -> dict[str, Any]:
    width, height = size
    if api in ("anthropic", _TOOLSET):
        return {"type": _TOOLSET}
    if api in _SINGLE_TOOLS:
        zoom = {"enable_zoom": True} if api == _SINGLE_TOOLS[0] else {}
        return {"type": api, "name": "computer", "display_width_px": width, "display_height_px": height, **zoom}
    if api == "openai":
        return {"type": "computer"}
    if api == "computer_use_preview":
        return {"type": api, "display_width": width, "display_height": height, "environment": "linux"}
    raise ValueError(
        f"api must be anthropic or openai, or an older tool: {', '.join(_SINGLE_TOOLS)}, computer_use_preview"
    )


def as_data(tool_call: object) -> Mapping[str, Any]:
    """From an SDK's object or a dict."""
    call: Any = tool_call.model_dump() if hasattr(tool_call, "model_dump") else tool_call
    match call:
        case {"type": "tool_use", "id": str()} | {"type": "computer_call", "call_id": str()}:
            return dict(call)
    raise ValueError("expected Anthropic's tool_use block with its id, or OpenAI's computer_call with its call_id")


def anthropic_action(call: Mapping[str, Any], size: tuple[int, int]) -> Action:
    name, given = call.get("name"), call.get("input")
    if call.get("toolset_name") not in (None, "computer"):
        raise ValueError("this call is for another toolset than the computer")
    if name == "computer" and isinstance(given, Mapping):
        name, given = given.get("action"), {key: value for key, value in given.items() if key != "action"}
    return actions.from_anthropic(name, given, size)


def anthropic_result(call: Mapping[str, Any], shown: bytes | str, *, failed: bool = False) -> dict[str, Any]:
    block = (
        {"type": "text", "text": shown}
        if isinstance(shown, str)
        else {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(shown)}}
    )
    toolset = {"toolset_name": call["toolset_name"]} if call.get("toolset_name") else {}
    return {"type": "tool_result", "tool_use_id": call["id"], **toolset, "content": [block], "is_error": failed}


def openai_actions(call: Mapping[str, Any], size: tuple[int, int]) -> list[Action]:
    batch = call.get("actions") or [call.get("action")]
    if not isinstance(batch, list | tuple) or len(batch) > _LARGEST_BATCH:
        raise ValueError(f"actions must be a list of at most {_LARGEST_BATCH}")
    return [actions.from_openai(action, size) for action in batch]


def openai_result(call: Mapping[str, Any], screenshot: bytes) -> dict[str, Any]:
    output = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{encoded(screenshot)}"}
    checks = call.get("pending_safety_checks")
    acknowledged = {"acknowledged_safety_checks": checks} if checks else {}
    return {"type": "computer_call_output", "call_id": call["call_id"], "output": output, **acknowledged}


def encoded(picture: bytes) -> str:
    return base64.b64encode(picture).decode()
