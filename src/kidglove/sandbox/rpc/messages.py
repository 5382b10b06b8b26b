"""What calls and replies hold, and how an exception crosses. No I/O."""

from __future__ import annotations

import errno
import json
import os
from abc import ABC, abstractmethod

from kidglove.approval.questions import Access
from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.sandbox.results import Denial, Result
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Self, TypeVar

    T = TypeVar("T")

PIECE = 1 << 20  # the most bytes of input, or of a file, that one call sends
LONGEST_WAIT = 20.0  # of a call that waits for news: less than the timeout of a proxy in between

Message = dict[str, "Any"]  # as JSON can hold it
Reply = tuple[Message, bytes]

_DENIALS = ("read", "write", "network", "command")
_ACCESS_LISTS = ("read", "write", "hosts")


class Ended(SandboxError):
    """The far end no longer has that sandbox running, or that command or file open."""


_ERRORS = {"ended": Ended, "policy": PolicyError, "sandbox": SandboxError, "value": ValueError}


class Transport(ABC):
    """Calls come from many threads at once, and one that waits must not hold up another."""

    @abstractmethod
    def exchange(self, operation: str, fields: Message, data: bytes) -> Reply:
        """Carry one call, at most once, and its reply back. Raises SandboxError."""

    def call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        return Answer(*self.exchange(operation, fields, data)).checked()


class _Received(ABC):
    """It comes from the other end, so a field is read only with its type. No message quotes a value."""

    def __init__(self, fields: Message, data: bytes = b"") -> None:
        self.fields, self.data = fields, data

    @abstractmethod
    def _fault(self, name: str) -> Exception: ...

    def get(self, name: str, kind: type[T]) -> T:
        value = self.fields.get(name)
        if type(value) is not kind:
            raise self._fault(name)
        return value

    def optional(self, name: str, kind: type[T]) -> T | None:
        return None if self.fields.get(name) is None else self.get(name, kind)

    def flag(self, name: str) -> bool:
        return bool(self.optional(name, bool))

    def items(self, name: str, kind: type[T]) -> list[T]:
        items = self.get(name, list)
        if not all(type(item) is kind for item in items):
            raise self._fault(name)
        return items

    def texts(self, name: str) -> dict[str, str]:
        table = self.optional(name, dict) or {}
        if not all(type(value) is str for value in table.values()):
            raise self._fault(name)
        return table

    def table(self, name: str) -> Self | None:
        fields = self.optional(name, dict)
        return None if fields is None else type(self)(fields)

    def access(self, name: str) -> Access | None:
        if (asked := self.table(name)) is None:
            return None
        read, write, hosts = (tuple(asked.items(each, str)) for each in _ACCESS_LISTS)
        return Access(read, write, hosts, asked.flag("git_commit"), asked.flag("unsandboxed"), asked.get("reason", str))


class Call(_Received):
    def _fault(self, name: str) -> Exception:
        return ValueError(f"the call's {name} is missing, or of the wrong type")


class Answer(_Received):
    def _fault(self, name: str) -> Exception:
        return malformed()

    def checked(self) -> Self:
        """Raises what `failure` made of an exception."""
        if "error" not in self.fields:
            return self
        kind, message = self.get("error", str), printable(self.get("message", str))
        if kind == "os":
            raise OSError(self.get("errno", int), message, self.optional("path", str))
        raise _ERRORS.get(kind, SandboxError)(message)

    def denials(self) -> list[Denial]:
        listed = map(Answer, self.items("denials", dict))
        found = [Denial(*(each.get(name, str) for name in Denial._fields)) for each in listed]
        if any(each.kind not in _DENIALS for each in found):
            raise malformed()
        return found

    def result(self) -> Result:
        """What `ending` said, without output."""
        status, duration = self.get("exit_code", int), self.get("duration", float)
        return Result(status, b"", b"", duration, self.optional("limit", str), self.denials())


def new_ref() -> int:
    return 1 + int.from_bytes(os.urandom(6))


def access_fields(access: Access) -> Message:
    if not isinstance(access, Access):
        raise TypeError(f"access must be an Access, not {type(access).__name__}")
    fields: Message = {
        "git_commit": bool(access.git_commit),
        "unsandboxed": bool(access.unsandboxed),
        "reason": str(access.reason),
    }
    for name in _ACCESS_LISTS:
        given = getattr(access, name)
        fields[name] = [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    return fields


def listed(denials: list[Denial]) -> Message:
    return {"denials": [each._asdict() for each in denials]}


def ending(result: Result) -> Message:
    fields = {"exit_code": result.exit_code, "limit": result.limit, "duration": float(result.duration)}
    return fields | listed(result.denials)


def failure(error: Exception) -> Message:
    """The reply to a call that raised. The text of an unexpected exception could quote anything, so is left out."""
    if isinstance(error, OSError) and (error.errno or isinstance(error, BrokenPipeError)):
        number, path = error.errno or errno.EPIPE, error.filename and str(error.filename)
        return {"error": "os", "message": error.strerror or os.strerror(number), "errno": number, "path": path}
    kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "sandbox")
    is_worded = isinstance(error, KidgloveError | OSError | ValueError)
    return {"error": kind, "message": str(error) if is_worded else f"the call failed with {type(error).__name__}"}


def packed(fields: Message, data: bytes = b"") -> bytes:
    """For a transport of bytes: one line of JSON, and then the data."""
    return json.dumps(fields).encode() + b"\n" + data


def unpacked(message: bytes) -> Reply:
    line, _, data = message.partition(b"\n")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        raise malformed() from None
    if not isinstance(fields, dict):
        raise malformed()
    return fields, data


def malformed() -> SandboxError:
    return SandboxError("the answer is not that of a kidglove server: check its URL, and that it is up to date")
