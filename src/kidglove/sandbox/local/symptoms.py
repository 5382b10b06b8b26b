"""Picking the signs of a refusal out of a command's output. Pure.

The kernel does not tell an unprivileged supervisor what it refused, so this reads what the command said.
"""

import os

from kidglove.record import Record

READ_ONLY, BUSY, FORBIDDEN, MISSING, OFFLINE = "read-only", "busy", "forbidden", "missing", "offline"
REFUSED = "refused"  # its one name is a loopback port
UNRESOLVED = "unresolved"  # a failed lookup, where OFFLINE is a failed connection
NO_REPOSITORY, UNSIGNED = "no repository", "unsigned"

_PHRASES = {
    b"gpg failed to sign the data": UNSIGNED,
    b"couldn't load public key": UNSIGNED,
    b"couldn't get agent socket": UNSIGNED,
    b"no private key found for": UNSIGNED,
    b"ssh-sign: no such file": UNSIGNED,  # 1Password's signer
    b"read-only file system": READ_ONLY,
    b"device or resource busy": BUSY,
    b"resource busy": BUSY,
    b"permission denied": FORBIDDEN,
    b"no such file or directory": MISSING,
    b"no such file": MISSING,  # dash
    b"directory nonexistent": MISSING,
    b"network is unreachable": OFFLINE,
    b"could not resolve": UNRESOLVED,
    b"couldn't connect to server": REFUSED,
    b"could not connect to server": REFUSED,
    b"connection refused": REFUSED,
    b"econnrefused": REFUSED,
    b"failure in name resolution": UNRESOLVED,
    b"failure resolving": UNRESOLVED,
    b"eai_again": UNRESOLVED,
    b"enetunreach": OFFLINE,
    b"not a git repository (or any": NO_REPOSITORY,
}
_WRITING = (
    "cannot create",
    "cannot touch",
    "cannot move",
    "cannot remove",
    "mkdir",
    "tee:",
    "sh: line",  # a redirection
    "writ",
)
# Python and Node word a failed read and a failed write alike, but the call shows in the trace.
_RUNTIME_ERRORS = ("[Errno ", "Error: E")
_WRITING_CALLS = (b"writeFile", b"appendFile", b"write_text", b"write_bytes", b"mkdir(", b', "w', b", 'w")
_QUOTES = (("'", "'"), ("\u2018", "\u2019"), ('"', '"'), ("`", "'"))
_KEPT = 1 << 15
_MOST_LINES = 40
_LONGEST_LINE = 8192
_MOST_NAMES = 8


class Excerpt:
    """The start and the end of a stream."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def add(self, data: bytes) -> None:
        room = _KEPT - len(self._head)
        if room:
            self._head += data[:room]
        self._tail = data[-_KEPT:] if len(data) - room >= _KEPT else (self._tail + data[room:])[-_KEPT:]

    def text(self) -> bytes:
        return self._head + b"\n" * (len(self._tail) == _KEPT) + self._tail


class Symptom(Record):
    kind: str
    names: tuple[str, ...]  # what it may be about, the likeliest first
    writing: bool
    removing: bool = False
    installing: bool = False  # said by pip


def symptoms(output: bytes) -> list[Symptom]:
    lowered = output.lower()
    present = [phrase for phrase in _PHRASES if phrase in lowered]
    found: dict[Symptom, None] = {}
    for line in dict.fromkeys(output.splitlines()) if present else ():
        for phrase in present:
            at = line.lower().find(phrase, 0, _LONGEST_LINE)
            if at >= 0 and len(found) < _MOST_LINES:
                text = os.fsdecode(line[:_LONGEST_LINE])
                before, after = os.fsdecode(line[:at]), os.fsdecode(line[at + len(phrase) : _LONGEST_LINE])
                finder = {OFFLINE: _hosts, UNRESOLVED: _hosts, REFUSED: _loopback_port}.get(_PHRASES[phrase])
                names = finder(text) if finder else _paths(text, before, after)
                installing = "Could not install packages" in before
                writing = installing or _is_writing(text, names, output)
                found[Symptom(_PHRASES[phrase], names, writing, "cannot remove" in before, installing)] = None
                break
    return list(found)


def _is_writing(line: str, names: tuple[str, ...], output: bytes) -> bool:
    wording = line.replace(names[0], "") if names else line
    if any(sign in wording for sign in _WRITING):
        return ": cd: " not in wording
    return any(sign in wording for sign in _RUNTIME_ERRORS) and any(call in output for call in _WRITING_CALLS)


def _quoted(line: str) -> list[str]:
    names = []
    line = line.replace("can't", "").replace("couldn't", "")
    for opening, closing in _QUOTES:
        rest = line
        while opening in rest:
            name, closed, rest = rest.partition(opening)[2].partition(closing)
            names += [name] * bool(closed and name)
    return names


def _paths(line: str, before: str, after: str) -> tuple[str, ...]:
    # As in "tool: some words path: reason", where the path may hold spaces, and in "reason: path".
    clause = before.rstrip(": ").rpartition(": ")[2]
    words = clause.split(" ")
    endings = [" ".join(words[first:]) for first in range(len(words))]
    absolute = [ending for ending in endings if ending.startswith("/")]
    names = _quoted(line) or [*absolute, *endings[-1:], *endings[:-1], after.strip(": ")]
    return tuple(dict.fromkeys(name for name in names if name and "\0" not in name))[:_MOST_NAMES]


def _loopback_port(line: str) -> tuple[str, ...]:
    for name in ("127.0.0.1", "localhost"):
        rest = line.partition(name)[2].lstrip(":/'\"), ").removeprefix("port").lstrip("= ")
        digits = rest[: len(rest) - len(rest.lstrip("0123456789"))]
        if 0 < len(digits) <= 5:
            return (digits,)
    return ()


def _hosts(line: str) -> tuple[str, ...]:
    for separator in "'\"(),=":
        line = line.replace(separator, " ")
    hosts = []
    for word in line.split():
        host = word.rpartition("://")[2].removeprefix("/dev/tcp/").partition("/")[0].rpartition("@")[2].strip(":.")
        name = host.partition(":")[0]
        is_name = name.replace(".", "").replace("-", "").isalnum() and name == name.lower()
        if "." in name and is_name and not name.startswith(("socket.", "urllib.")):
            hosts.append(host)
    return tuple(hosts[:1])
