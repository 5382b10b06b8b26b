"""Anthropic's and OpenAI's computer actions, checked whole and turned into the same few steps. No I/O."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kidglove.integrations.desktop import keys
from kidglove.text import excerpt

LONGEST_TEXT = 20_000
LONGEST_WAIT = 300
MOST_REPEATS = 100
_MOST_POINTS = 1000
_PIXELS_PER_CLICK = 120  # what a click of the wheel moves a page in Chromium
_OPENAI_WAIT = 1.0
_DRAG_STEPS = 5
_DRAG_PAUSE = 0.02

_LEFT = 1
_WHEEL = {"up": 4, "down": 5, "left": 6, "right": 7}
_BUTTONS = {"left": _LEFT, "wheel": 2, "middle": 2, "right": 3, "back": 8, "forward": 9}
_CLICKS = {
    "left_click": (_LEFT, 1),
    "middle_click": (2, 1),
    "right_click": (3, 1),
    "double_click": (_LEFT, 2),
    "triple_click": (_LEFT, 3),
}
ANTHROPIC = {
    **dict.fromkeys(("screenshot", "cursor_position", "left_mouse_down", "left_mouse_up"), ""),
    **dict.fromkeys(_CLICKS, "coordinate text key"),
    "mouse_move": "coordinate",
    "left_click_drag": "start_coordinate coordinate text key",
    "scroll": "scroll_direction scroll_amount coordinate text",
    "type": "text",
    "key": "text repeat",
    "hold_key": "text duration",
    "wait": "duration",
    "zoom": "region",
}
_OPENAI = {
    "click": "x y button keys",
    **dict.fromkeys(("double_click", "move"), "x y keys"),
    "drag": "path keys",
    "scroll": "x y scroll_x scroll_y keys",
    "keypress": "keys",
    "type": "text",
    **dict.fromkeys(("wait", "screenshot"), ""),
}


@dataclass(frozen=True)
class Move:
    """In a screenshot's pixels."""

    x: int
    y: int


@dataclass(frozen=True)
class Button:
    number: int
    is_down: bool


@dataclass(frozen=True)
class Type:
    keysyms: tuple[int, ...]


@dataclass(frozen=True)
class Wait:
    seconds: float


@dataclass(frozen=True)
class Holding:
    keysyms: tuple[int, ...]
    steps: list[Step] = field(default_factory=list)


Step = Move | Button | Type | Wait | Holding


@dataclass(frozen=True)
class Action:
    name: str
    given: Mapping[str, Any]
    steps: list[Step]
    region: tuple[int, int, int, int] | None = None


class _Fields:
    def __init__(self, known: Mapping[str, str], name: object, given: object, size: tuple[int, int]) -> None:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"there is no action {excerpt(str(name))}: the actions are {', '.join(known)}")
        if not isinstance(given, Mapping):
            raise ValueError(f"the parameters of {name} must be an object")
        self.name, self.size = name, size
        self.given = {key: value for key, value in given.items() if value is not None}
        for key in self.given.keys() - known[name].split():
            raise ValueError(
                f"{name} has no {excerpt(str(key))}: it takes {', '.join(known[name].split()) or 'nothing'}"
            )

    def wrong(self, key: str, wanted: str) -> ValueError:
        return ValueError(f"{self.name} needs {key} to be {wanted}")

    def number(self, key: str, least: float, most: float, default: int | None = None) -> float:
        value = self.given.get(key, default)
        if not isinstance(value, int | float) or isinstance(value, bool) or not least <= value <= most:
            raise self.wrong(key, f"a number from {least} to {most}")
        return value

    def text(self, key: str) -> str:
        value = self.given.get(key)
        if not isinstance(value, str) or len(value) > LONGEST_TEXT:
            raise self.wrong(key, f"text of at most {LONGEST_TEXT} characters")
        return value

    def choice(self, key: str, choices: Mapping[str, int], default: str | None = None) -> int:
        value = self.given.get(key, default)
        if not isinstance(value, str) or value.lower() not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}")
        return choices[value.lower()]

    def point(self, key: str, value: object) -> Move:
        width, height = self.size
        match value:
            case [int(x) | float(x), int(y) | float(y)] if 0 <= x < width and 0 <= y < height:
                return Move(int(x), int(y))
        raise self.wrong(key, f"a point on the screenshot, from [0, 0] to [{width - 1}, {height - 1}]")

    def move(self, key: str, *, optional: bool = False) -> list[Move]:
        return [] if optional and key not in self.given else [self.point(key, self.given.get(key))]

    def key_names(self) -> tuple[int, ...]:
        names = self.given.get("keys", [])
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise self.wrong("keys", 'a list of names, such as ["CTRL", "S"]')
        return keys.of_names(list(names))


def from_anthropic(name: object, given: object, size: tuple[int, int]) -> Action:
    fields = _Fields(ANTHROPIC, name, given, size)
    region = _region(fields) if fields.name == "zoom" else None
    return Action(fields.name, fields.given, _anthropic_steps(fields), region)


def _anthropic_steps(fields: _Fields) -> list[Step]:
    match fields.name:
        case "type":
            return [Type(keys.of_text(fields.text("text")))]
        case "key":
            return [Holding(keys.of_combination(fields.text("text")))] * int(
                fields.number("repeat", 1, MOST_REPEATS, 1)
            )
        case "hold_key":
            return [
                Holding(keys.of_combination(fields.text("text")), [Wait(fields.number("duration", 0, LONGEST_WAIT))])
            ]
        case "wait":
            return [Wait(fields.number("duration", 0, LONGEST_WAIT))]
        case "mouse_move":
            return [*fields.move("coordinate")]
        case "left_mouse_down" | "left_mouse_up":
            return [Button(_LEFT, fields.name == "left_mouse_down")]
        case "left_click_drag":  # The oldest tool starts where the pointer is.
            mouse = _drag(fields.move("start_coordinate", optional=True), fields.move("coordinate"))
        case "scroll":
            wheel = _clicks(
                fields.choice("scroll_direction", _WHEEL), int(fields.number("scroll_amount", 0, MOST_REPEATS))
            )
            mouse = [*fields.move("coordinate", optional=True), *wheel]
        case name if name in _CLICKS:
            mouse = [*fields.move("coordinate", optional=True), *_clicks(*_CLICKS[name])]
        case _:
            return []
    held = [
        keysym for key in ("text", "key") if fields.given.get(key) for keysym in keys.of_combination(fields.text(key))
    ]
    return [Holding(tuple(held), mouse)]


def _region(fields: _Fields) -> tuple[int, int, int, int]:
    width, height = fields.size
    match fields.given.get("region"):
        case [int(x0), int(y0), int(x1), int(y1)] if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height:
            return x0, y0, x1, y1
    raise fields.wrong("region", f"[x0, y0, x1, y1], from top left to bottom right, within {width} by {height}")


def from_openai(action: object, size: tuple[int, int]) -> Action:
    if not isinstance(action, Mapping):
        raise ValueError('an action must be an object, such as {"type": "screenshot"}')
    fields = _Fields(_OPENAI, action.get("type"), {key: action[key] for key in action if key != "type"}, size)
    return Action(fields.name, fields.given, _openai_steps(fields))


def _openai_steps(fields: _Fields) -> list[Step]:
    match fields.name:
        case "screenshot":
            return []
        case "wait":
            return [Wait(_OPENAI_WAIT)]
        case "type":
            return [Type(keys.of_text(fields.text("text")))]
        case "keypress":
            if not (pressed := fields.key_names()):
                raise fields.wrong("keys", "at least one key")
            return [Holding(pressed)]
        case "drag":
            path = fields.given.get("path")
            if not (isinstance(path, list | tuple) and 2 <= len(path) <= _MOST_POINTS):
                raise fields.wrong("path", f"a list of 2 to {_MOST_POINTS} points")
            points = [
                fields.point("each of path", isinstance(at, Mapping) and [at.get("x"), at.get("y")]) for at in path
            ]
            return [Holding(fields.key_names(), _drag(points[:1], points[1:]))]
    mouse: list[Step] = [fields.point("x and y", [fields.given.get("x"), fields.given.get("y")])]
    if fields.name == "click":
        mouse += _clicks(fields.choice("button", _BUTTONS, "left"), 1)
    elif fields.name == "double_click":
        mouse += _clicks(_LEFT, 2)
    elif fields.name == "scroll":
        furthest = MOST_REPEATS * _PIXELS_PER_CLICK
        for key, back, forth in (("scroll_x", "left", "right"), ("scroll_y", "up", "down")):
            pixels = fields.number(key, -furthest, furthest, 0)
            mouse += _clicks(_WHEEL[back if pixels < 0 else forth], math.ceil(abs(pixels) / _PIXELS_PER_CLICK))
    return [Holding(fields.key_names(), mouse)]


def _clicks(button: int, count: int) -> list[Step]:
    return [Button(button, is_down) for _ in range(count) for is_down in (True, False)]


def _drag(start: list[Move], path: list[Move]) -> list[Step]:
    """Programs take a drag for one only if they see the pointer on its way."""
    if start and len(path) == 1:
        (x, y), dx, dy = (start[0].x, start[0].y), path[0].x - start[0].x, path[0].y - start[0].y
        path = [Move(x + dx * step // _DRAG_STEPS, y + dy * step // _DRAG_STEPS) for step in range(1, _DRAG_STEPS + 1)]
    pause = Wait(_DRAG_PAUSE)
    return [*start, Button(_LEFT, True), *(step for at in path for step in (pause, at)), pause, Button(_LEFT, False)]


# A model's tool call, and the result to send back.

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
    return from_anthropic(name, given, size)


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
    return [from_openai(action, size) for action in batch]


def openai_result(call: Mapping[str, Any], screenshot: bytes) -> dict[str, Any]:
    output = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{encoded(screenshot)}"}
    checks = call.get("pending_safety_checks")
    acknowledged = {"acknowledged_safety_checks": checks} if checks else {}
    return {"type": "computer_call_output", "call_id": call["call_id"], "output": output, **acknowledged}


def encoded(picture: bytes) -> str:
    return base64.b64encode(picture).decode()
