"""Reading JSON from a client. No message quotes a value, which may be a secret."""

from __future__ import annotations

import base64
import json
from typing import Any, TypeVar

from starlette.requests import Request

from kidglove.service.problems import Problem

LARGEST_BODY = 1 << 20
_MOST_ITEMS = 4096
_MOST_MARKS = 1 << 19

T = TypeVar("T")


async def read_body(request: Request, most: int = LARGEST_BODY) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise Problem(400, f"the request is over {most >> 20} MiB")
    return bytes(body)


class Fields:
    """A JSON object. A field that is absent or null reads as None, and unknown ones are ignored."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    @classmethod
    def parse(cls, body: bytes) -> Fields:
        # Parsed, `[[],[],...]` takes twenty times its size, and every tenant waits meanwhile.
        if len(body) > _MOST_MARKS and sum(map(body.count, b",[{")) > _MOST_MARKS:
            raise Problem(400, f"the request has over {_MOST_MARKS:,} commas and brackets")
        try:
            values = json.loads(body) if body.strip() else {}
        except (ValueError, RecursionError):
            raise Problem(400, "the request is not valid JSON") from None
        if not isinstance(values, dict | None):
            raise Problem(400, "the request must be a JSON object")
        return cls(values or {})

    @classmethod
    async def of(cls, request: Request) -> Fields:
        return cls.parse(await read_body(request))

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def truth(self, name: str) -> bool | None:
        return self._get(name, bool, "true or false")

    def whole(self, name: str, least: int, most: int) -> int | None:
        expected = f"a whole number from {least} to {most}"
        given = self.values.get(name)
        number = int(given) if isinstance(given, float) and given.is_integer() else self._get(name, int, expected)
        if number is not None and not least <= number <= most:
            raise Problem(400, f"{name} must be {expected}")
        return number

    def text(self, name: str) -> str | None:
        text = self._get(name, str, "a string")
        return None if text is None else checked(text, name)

    def required(self, name: str) -> str:
        if not (text := self.text(name)):
            raise Problem(400, f"{name} is missing")
        return text

    def data(self, name: str) -> bytes:
        try:
            return base64.b64decode(self.text(name) or "", validate=True)
        except ValueError:
            raise Problem(400, f"{name} must be base64") from None

    def table(self, name: str) -> Fields:
        return Fields(self._get(name, dict, "an object") or {})

    def texts(self, name: str) -> list[str] | None:
        items = self._get(name, list, "a list of strings")
        return None if items is None else _all_text(items, name)

    def names(self, name: str) -> dict[str, str]:
        table = self.table(name).values
        return dict(zip(_all_text(list(table), name), _all_text(list(table.values()), name), strict=True))

    def variables(self, name: str) -> dict[str, str]:
        variables = self.names(name)
        if any(not key or "=" in key for key in variables):
            raise Problem(400, f"{name}: a variable's name cannot be empty or contain =")
        return variables

    def _get(self, name: str, kind: type[T], expected: str) -> T | None:
        value = self.values.get(name)
        if value is None or type(value) is kind:
            return value
        raise Problem(400, f"{name} must be {expected}")


def checked(text: str, name: str) -> str:
    try:
        if b"\0" not in text.encode():
            return text
    except UnicodeError:
        pass
    raise Problem(400, f"{name} holds a NUL or half a surrogate pair")


def _all_text(items: list[Any], name: str) -> list[str]:
    if len(items) > _MOST_ITEMS or not all(isinstance(item, str) for item in items):
        raise Problem(400, f"{name} must hold only strings, and at most {_MOST_ITEMS}")
    return [checked(item, name) for item in items]
