"""The tables of a policy, once checked. None always means "not stated"."""

from __future__ import annotations

import os

from kidglove.policy.patterns import Pattern, name_matches
from kidglove.record import Record

LONGEST_TOOL_NAME = 128  # the protocol's own limit


class Env(Record):
    passed: tuple[str, ...] = ()  # names of the caller's variables, in which `*` is a wildcard
    set: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        # Values may be secrets, and reprs end up in logs.
        names = ", ".join(f"{name!r}: ..." for name, _ in self.set)
        return f"Env(passed={self.passed!r}, set={{{names}}})"


class Filesystem(Record):
    read: tuple[str, ...] = ()  # absolute and normalised, with symlinks unresolved
    write: tuple[str, ...] = ()
    hide: tuple[Pattern, ...] = ()
    protect: tuple[Pattern, ...] = ()
    unprotect: tuple[str, ...] = ()  # names to drop from the built-in protected list
    git: str | None = None


class Commands(Record):
    deny: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()


class Limits(Record):
    memory: int | None = None  # bytes
    cpus: float | None = None
    pids: int | None = None
    disk: int | None = None  # bytes
    timeout: float | None = None  # seconds
    output: int | None = None  # bytes captured
    fuel: int | None = None  # WebAssembly instructions for each command, roughly

    def or_defaults(self) -> Limits:
        return self._over(default_limits())

    def _over(self, earlier: Limits) -> Limits:
        stated = {name: value for name, value in self._asdict().items() if value is not None}
        return earlier._replace(**stated)


def default_limits() -> Limits:
    """Enough for ordinary work, and little enough that a runaway leaves the host usable."""
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Limits(memory=physical_memory // 2, pids=4096, disk=16 << 30, output=64 << 20)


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


def check_distinct(found: tuple[McpServer, ...]) -> None:
    variables = [server.variable for server in found]
    for server in found:
        if variables.count(server.variable) > 1:
            raise ValueError(f"two servers would share the variable {server.variable}: rename one")
