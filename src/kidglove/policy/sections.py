"""The tables of a policy, once checked. None always means "not stated"."""

from __future__ import annotations

import os

from kidglove.policy.patterns import Pattern
from kidglove.record import Record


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
