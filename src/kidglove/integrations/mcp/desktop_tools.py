"""The tools that `kidglove mcp --desktop` adds."""

from typing import Any

from mcp import types

from kidglove.errors import KidgloveError
from kidglove.integrations.desktop import actions
from kidglove.integrations.desktop.actions import encoded
from kidglove.integrations.desktop.desktop import Desktop
from kidglove.integrations.mcp.calls import Call

_TAKEOVER_TIMEOUT = 600.0
_COMPUTER = """Use the mouse and keyboard of a {}x{} Linux desktop in the sandbox. An action returns a screenshot, taken
once the screen has settled. ctrl+alt+t opens a terminal, and a program that `run` starts opens its windows here."""
_BROWSE = "Open an address in the desktop's Chromium, and return a screenshot. The sandbox's network rules apply."
_ASK = """Ask the user to take control of the desktop, as for a login, and wait until they hand it back. First open the
page with browse, and tell them that `kidglove desktop --list` prints where to go. Taking control ends every program
but the browser. Never ask for a password in any other way."""


def _numbers(count: int, description: str) -> dict[str, Any]:
    shape = {"type": "array", "items": {"type": "integer"}, "minItems": count, "maxItems": count}
    return shape | {"description": description}


_PARAMETERS = {
    "action": {"type": "string", "enum": list(actions.ANTHROPIC)},
    "coordinate": _numbers(2, "[x, y] on the screenshot: where to click, move, scroll or drag to."),
    "start_coordinate": _numbers(2, "Where left_click_drag starts."),
    "text": {
        "type": "string",
        "description": "What to type; the keys to press, as in ctrl+s; or keys held in a click.",
    },
    "repeat": {"type": "integer", "description": "How often key presses them."},
    "scroll_direction": {"type": "string", "enum": ["up", "down", "left", "right"]},
    "scroll_amount": {"type": "integer", "description": "Clicks of the wheel."},
    "duration": {"type": "number", "description": "Seconds, for wait and hold_key."},
    "region": _numbers(4, "[x0, y0, x1, y1] for zoom to enlarge."),
}


class DesktopTools:
    def __init__(self, desktop: Desktop) -> None:
        self._desktop = desktop
        self.tools = [
            _tool("computer", "Use the desktop", _COMPUTER.format(*desktop._screen.shown), _PARAMETERS),
            _tool("browse", "Open a web page", _BROWSE, {"url": {"type": "string"}}),
            _tool("ask_for_takeover", "Ask the user to take control", _ASK, {"reason": {"type": "string"}}),
        ]
        self.names = {tool.name for tool in self.tools}

    def perform(self, call: Call, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        failed = False
        try:
            shown = self._answer(call, name, dict(arguments))
        except (KidgloveError, ValueError) as error:
            shown, failed = str(error), True
        if isinstance(shown, str):
            return types.CallToolResult(content=[types.TextContent(text=shown)], is_error=failed)
        return types.CallToolResult(content=[types.ImageContent(data=encoded(shown), mime_type="image/png")])

    def _answer(self, call: Call, name: str, arguments: dict[str, Any]) -> bytes | str:
        if name == "computer":
            return self._desktop.act(arguments.pop("action", ""), **arguments)
        key = "url" if name == "browse" else "reason"
        if list(arguments) != [key] or not isinstance(arguments[key], str):
            raise ValueError(f"{name} takes one argument, the text {key}")
        if name == "browse":
            return self._desktop._browse(arguments[key])
        if not self._desktop._control.ask(arguments[key], _TAKEOVER_TIMEOUT, call.cancelled.is_set):
            raise KidgloveError("the user has not taken control and handed it back yet: ask them in the conversation")
        return "The user has handed control back. Take a screenshot to see where things stand."


def _tool(name: str, title: str, description: str, properties: dict[str, Any]) -> types.Tool:
    """The first property is the required one."""
    schema = {"type": "object", "properties": properties, "required": [*properties][:1], "additionalProperties": False}
    hints = types.ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=True)
    return types.Tool(
        name=name, title=title, description=" ".join(description.split()), input_schema=schema, annotations=hints
    )
