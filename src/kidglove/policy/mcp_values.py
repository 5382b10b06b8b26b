"""The reader for [mcp.NAME]. No message here shows a command or a variable: either may hold a pasted secret."""

from __future__ import annotations

from kidglove.policy import values
from kidglove.policy.globs import name_matches
from kidglove.policy.paths import absolute
from kidglove.policy.spelling import excerpt
from kidglove.policy.values import Origin
from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_SERVERS = 64
LONGEST_TOOL_NAME = 128  # the protocol's own limit
_LONGEST_NAME = 64


class McpServer(Record):
    """A server that runs outside the sandbox."""

    name: str  # in lower case
    command: tuple[str, ...]
    env: tuple[str, ...]  # the names of the host's variables that it gets
    tools: tuple[str, ...]  # names, in which * stands for any text

    @property
    def variable(self) -> str:
        """Inside the sandbox, this holds its URL."""
        return f"KIDGLOVE_MCP_{self.name.upper().replace('-', '_')}"

    def offers(self, tool: str) -> bool:
        return len(tool) <= LONGEST_TOOL_NAME and any(name_matches(pattern, tool) for pattern in self.tools)

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r}, tools={self.tools!r}, ...)"


def servers(value: object, origin: Origin) -> tuple[McpServer, ...]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise ValueError("expected a table for each server, such as [mcp.github] with a command and tools")
    if len(value) > MOST_SERVERS:
        raise ValueError(f"has {len(value):,} servers, and the most allowed is {MOST_SERVERS}")
    found = []
    for written, table in value.items():
        name = _name(written)
        try:
            found.append(_server(name, table, origin))
        except ValueError as problem:
            raise ValueError(f"{name}: {problem}") from None
    check_distinct(tuple(found))
    return tuple(found)


def check_distinct(found: tuple[McpServer, ...]) -> None:
    variables = [server.variable for server in found]
    for server in found:
        if variables.count(server.variable) > 1:
            raise ValueError(f"two servers would share the variable {server.variable}: rename one")


def _name(value: object) -> str:
    name = values.string(value)
    if not (_is_word(name, "-_") and len(name) <= _LONGEST_NAME):
        raise ValueError(f'"{excerpt(name)}": a name is up to {_LONGEST_NAME} ASCII letters, digits, - and _')
    return name.lower()


def _server(name: str, table: dict[object, object], origin: Origin) -> McpServer:
    stated: dict[str, Any] = {"env": ()}
    for key, value in values.fields(table, *_READERS).items():
        try:
            stated[key] = _READERS[key](value, origin)
        except ValueError as problem:
            raise ValueError(f"{key}: {problem}") from None
    if "command" not in stated:
        raise ValueError('say how to start it, as in command = ["github-mcp-server", "stdio"]')
    if "tools" not in stated:
        raise ValueError('list the tools that the sandbox may call, as in tools = ["get_issue", "list_*"]')
    return McpServer(name, **stated)


def _command(value: object, origin: Origin) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f'expected a list of arguments such as ["server", "stdio"], not {values.kind_of(value)}')
    values.check_count(len(value))
    words = [values.string(word) for word in value]
    if not words or not words[0].strip():
        raise ValueError("the command is empty: name the server's program")
    if "/" in words[0]:
        words[0] = absolute(words[0], origin.folder)
    return tuple(words)


def _variable(name: str, _origin: Origin) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("expected the names of variables, such as GITHUB_TOKEN, without values or wildcards")
    return name


def _tool(pattern: str, _origin: Origin) -> str:
    if not (_is_word(pattern, "-_./:*") and len(pattern) <= LONGEST_TOOL_NAME):
        raise ValueError(f'"{excerpt(pattern)}": expected one tool\'s name, in which only * is a wildcard')
    return pattern


def _is_word(text: str, punctuation: str) -> bool:
    return bool(text) and text.isascii() and all(char.isalnum() or char in punctuation for char in text)


_READERS: dict[str, values.Reader] = {
    "command": _command,
    "env": values.list_of(_variable),
    "tools": values.list_of(_tool),
}
