"""The one interface between a remote sandbox and whatever carries its calls."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from kidglove.errors import PolicyError, SandboxError
from kidglove.sandbox.results import Denial
from kidglove.text import printable

PIECE = 1 << 20  # the most bytes that one call sends

Message = dict[str, Any]  # as JSON can hold it
T = TypeVar("T")

_ERRORS = {"policy": PolicyError, "value": ValueError}
_DENIALS = ("read", "write", "network", "command")


class Ended(SandboxError):
    """The server no longer has that sandbox running, or that command or file open."""


class Transport(ABC):
    """Calls come from many threads at once, and one that waits must not hold up another."""

    @abstractmethod
    def exchange(self, operation: str, fields: Message, data: bytes) -> tuple[Message, bytes]:
        """Carry one call to `service.own.calls.perform`, at most once, and its answer back. Raises SandboxError."""

    def call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        answer = Answer(*self.exchange(operation, fields, data))
        if "error" not in answer.fields:
            return answer
        kind = answer.get("error", str)
        if kind == "os":
            number = answer.get("errno", int)
            raise OSError(number, os.strerror(number & 0xFFFF), answer.optional("path", str))
        raise (Ended if kind == "ended" else _ERRORS.get(kind, SandboxError))(printable(answer.get("message", str)))


class Answer:
    def __init__(self, fields: Message, data: bytes = b"") -> None:
        self.fields, self.data = fields, data

    def get(self, name: str, kind: type[T]) -> T:
        value = self.fields.get(name)
        if type(value) is not kind:
            raise malformed()
        return value

    def optional(self, name: str, kind: type[T]) -> T | None:
        return None if self.fields.get(name) is None else self.get(name, kind)

    def each(self, name: str) -> list[Answer]:
        items = self.get(name, list)
        if not all(isinstance(item, dict) for item in items):
            raise malformed()
        return list(map(Answer, items))

    def denials(self) -> list[Denial]:
        found = [Denial(*(each.get(name, str) for name in Denial._fields)) for each in self.each("denials")]
        if any(each.kind not in _DENIALS for each in found):
            raise malformed()
        return found


def malformed() -> SandboxError:
    return SandboxError("the answer is not that of a kidglove server: check its URL, and that it is up to date")
