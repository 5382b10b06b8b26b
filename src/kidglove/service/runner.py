"""The one interface between the service and its sandboxes. Only plain data and bytes cross it.

A sandbox is named by the caller's id. A command, an open file, a watch or a connection is named by a handle, which
lasts until it is released or its sandbox ends. A snapshot is named by the key that `snapshot` returned.

Any call may raise Gone, StoreError, NoSuchUser, TooManyHandles, another KidgloveError, or the OSError that the
sandbox met. A relative path, or one with `~`, starts at the user's home. A user of None is the account `user`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from kidglove import Denial, KidgloveError
from kidglove.policy.network import Narrowing, Rule
from kidglove.sandbox import hosting
from kidglove.sandbox.local import streams

Entry = streams.Entry
Usage = hosting.Usage
Action = Literal["stat", "list", "make_folder", "move", "remove"]


class Gone(KidgloveError):
    """The sandbox is no longer running."""


class StoreError(KidgloveError):
    """Its message is for the operator."""


class NoSuchUser(KidgloveError):
    pass


class TooManyHandles(KidgloveError):
    pass


@dataclass(frozen=True)
class TemplateFacts:
    """What a template turned out to give. Its limits are the most that a request may ask for."""

    backend: str
    hides_neighbours: bool
    shares_kernel: bool
    has_users: bool
    has_snapshots: bool
    keeps_memory: bool
    memory: int
    cpus: float
    disk: int
    pids: int
    output: int
    allowed: tuple[Rule, ...]


@dataclass(frozen=True)
class Launch:
    template: str
    snapshot: str | None = None
    memory: int | None = None
    cpus: int | None = None
    narrowing: Narrowing | None = None
    policy: dict[str, Any] | None = None  # tables of a policy that only take away


@dataclass(frozen=True)
class Scan:
    running: frozenset[str]
    dead: frozenset[str]  # ended by themselves, and still to be killed


@dataclass(frozen=True)
class Command:
    argv: list[str]
    user: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    timeout: float | None = None
    has_input: bool = False
    terminal: tuple[int, int] | tuple[int, int, bool, bool] | None = None  # the fields of a Pty
    merge_stderr: bool = False
    is_script: bool = False  # `bash -c SCRIPT`, which is judged and reported as the script alone


@dataclass(frozen=True)
class Output:
    stream: str  # "stdout" or "stderr"
    data: bytes


@dataclass(frozen=True)
class Exit:
    code: int
    limit: str | None
    denials: list[Denial]
    duration: float = 0


class Runner(ABC):
    @abstractmethod
    async def open(self) -> dict[str, TemplateFacts]:
        """Clear away what a killed server left, and prepare the templates."""

    @abstractmethod
    async def close(self) -> None:
        """Kill every sandbox."""

    @abstractmethod
    async def survey(self) -> Scan: ...

    @abstractmethod
    async def pool_levels(self) -> dict[str, int]:
        """How many warm sandboxes each template has."""

    # Sandboxes

    @abstractmethod
    async def create(self, sandbox: str, launch: Launch) -> None: ...

    @abstractmethod
    async def kill(self, sandbox: str) -> list[Denial]:
        """Returns, once nothing of it is left, the denials that no command has reported. It need not exist."""

    @abstractmethod
    async def home(self, sandbox: str) -> str:
        """That of the account `user`."""

    @abstractmethod
    async def narrow(self, sandbox: str, narrowing: Narrowing) -> None: ...

    @abstractmethod
    async def usage(self, sandbox: str) -> Usage: ...

    # Snapshots

    @abstractmethod
    async def snapshot(self, sandbox: str, *, durable: bool, memory: bool) -> str:
        """A durable one is in the store on return. Any other lasts no longer than this runner. One at a time."""

    @abstractmethod
    async def forget(self, key: str) -> None: ...

    @abstractmethod
    async def sweep(self, wanted: Collection[str]) -> int:
        """Delete all other snapshots from the store, and say how many. Not while one is being taken."""

    # Commands

    @abstractmethod
    async def start(self, sandbox: str, command: Command) -> tuple[int, int]:
        """Returns a handle, and its process id inside. Releasing the handle does not end it."""

    @abstractmethod
    async def output(self, sandbox: str, handle: int) -> Output | Exit:
        """The command waits while this is not called."""

    @abstractmethod
    async def signal(self, sandbox: str, handle: int, number: int) -> None:
        """SIGKILL ends all that it started, too."""

    @abstractmethod
    async def resize(self, sandbox: str, handle: int, rows: int, columns: int) -> None: ...

    # Files and ports

    @abstractmethod
    async def act(
        self, sandbox: str, action: Action, path: str, user: str | None, *, depth: int = 1, destination: str = ""
    ) -> list[Entry]: ...

    @abstractmethod
    async def open_file(
        self, sandbox: str, path: str, user: str | None, *, labels: dict[str, str] | None = None
    ) -> tuple[int, str]:
        """Returns a handle and the whole path. With `labels`, even none, it is for writing."""

    @abstractmethod
    async def watch(self, sandbox: str, path: str, user: str | None, *, recursive: bool) -> tuple[int, str]:
        """Returns a handle and the whole path."""

    @abstractmethod
    async def changes(self, sandbox: str, handle: int) -> list[Entry]:
        """Wait for at least one."""

    @abstractmethod
    async def dial(self, sandbox: str, port: int) -> int: ...

    # Handles

    @abstractmethod
    async def read(self, sandbox: str, handle: int) -> bytes:
        """From a file or a connection. Empty at the end."""

    @abstractmethod
    async def write(self, sandbox: str, handle: int, data: bytes) -> None:
        """To a file, a connection or a command. It waits for room."""

    @abstractmethod
    async def finish(self, sandbox: str, handle: int) -> None:
        """End a command's input, or a file, which is then whole."""

    @abstractmethod
    async def release(self, sandbox: str, handle: int) -> None:
        """It never fails."""
