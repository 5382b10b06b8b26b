"""Reading a plainly written command line without argparse, which takes longer to import than a sandbox to start.

Only whole flags, their values and `-- COMMAND` are read here. All else, and so every error, is left to argparse.
"""

from __future__ import annotations

from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# argparse's own values
REMAINDER: Any = "..."
SUPPRESS = "==SUPPRESS=="

_DEFAULTS = {"store": None, "append": None, "store_true": False}


def read(configure: Callable[[Any], None], words: list[str]) -> Any:
    """What argparse would make of these words, for a command that ends in a remainder, or else None."""
    grammar = _Grammar()
    configure(grammar)
    return grammar.read(words)


class _Grammar:
    """Takes the place of an ArgumentParser in a command's `configure`."""

    def __init__(self) -> None:
        self._flags: dict[str, tuple[str, str]] = {}  # its field and action
        self._remainder: str | None = None
        self._is_plain = True

    def add_argument(self, name: str, *, metavar: str = "", help: str = "", **options: str) -> None:
        if options == {"nargs": REMAINDER}:
            self._remainder = name
            return
        field, action = options.pop("dest", name.lstrip("-").replace("-", "_")), options.pop("action", "store")
        self._is_plain &= name.startswith("-") and action in _DEFAULTS and not options
        self._flags[name] = field, action

    def add_argument_group(self, _title: str) -> _Grammar:
        return self

    def read(self, words: list[str]) -> SimpleNamespace | None:
        if not (self._is_plain and self._remainder):
            return None
        values: dict[str, Any] = {field: _DEFAULTS[action] for field, action in self._flags.values()}
        while words and words[0] != "--":
            if words[0] not in self._flags:
                return None
            field, action = self._flags[words[0]]
            if action == "store_true":
                values[field], words = True, words[1:]
            elif len(words) < 2 or words[1].startswith("-"):
                return None
            else:
                values[field] = [*(values[field] or ()), words[1]] if action == "append" else words[1]
                words = words[2:]
        return SimpleNamespace(**values, **{self._remainder: words})
