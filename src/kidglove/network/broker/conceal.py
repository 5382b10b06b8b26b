"""Taking a server's secrets out of what it says."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from kidglove.network.scrub import forms, scrub

SHORTEST_SECRET = 4
_SWITCHES = ("true", "false")


class Concealer:
    """Works on parsed JSON, so that no way of escaping a character gets a value past it."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._replacements: dict[bytes, bytes] = {}
        for name, value in variables.items():
            secret = value.strip()
            if len(secret) >= SHORTEST_SECRET and secret.lower() not in _SWITCHES:
                self._replacements |= forms(os.fsencode(secret), f"concealed_{name}".encode())

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._text(value)
        if type(value) in (int, float) and (text := self._text(str(value))) != str(value):
            return text
        return value

    def _text(self, text: str) -> str:
        return scrub(text.encode(errors="replace"), self._replacements).decode(errors="replace")
