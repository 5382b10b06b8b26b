"""Finding a user in a sandbox's own /etc/passwd and /etc/group. Pure: the files are the sandbox's, and untrusted."""

from __future__ import annotations

from kidglove.errors import SandboxError
from kidglove.record import Record
from kidglove.text import printable

_IDS = 65536  # as many as a sandbox has


class Account(Record):
    name: str
    user: int
    group: int
    groups: tuple[int, ...] = ()
    home: str = "/"


def find(wanted: str | int, passwd: bytes, group: bytes) -> Account:
    """By name or number. As in Docker, a number needs no entry."""
    if isinstance(wanted, bool) or not isinstance(wanted, str | int):
        raise TypeError(f"user must be a name or a number, not {type(wanted).__name__}")
    number = _number(str(wanted))
    for fields in _rows(passwd, 7):
        user, own_group = _number(fields[2]), _number(fields[3])
        if user is not None and own_group is not None and (fields[0] == wanted or user == number):
            member_of = (_number(row[2]) for row in _rows(group, 4) if fields[0] in row[3].split(","))
            groups = {own_group, *(each for each in member_of if each is not None)}
            return Account(fields[0], user, own_group, tuple(sorted(groups)), fields[5] or "/")
    if number is None:
        raise SandboxError(
            printable(f"the sandbox has no user {wanted}: add one with `adduser`, or give an id below {_IDS}")
        )
    return Account(str(number), number, number)


def _rows(content: bytes, width: int) -> list[list[str]]:
    rows = (line.split(":") for line in content.decode(errors="replace").splitlines() if "\0" not in line)
    return [row for row in rows if len(row) == width]


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 5 and int(text) < _IDS else None
