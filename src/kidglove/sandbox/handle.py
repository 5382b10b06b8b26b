"""What can be done to a sandbox, whether this process runs it or another does.

The exported classes check their caller's arguments and call these. Front ends that need more than those classes offer
use these too: `handle_of` in `sandbox.py` gives them the handle.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from kidglove.record import Record
from kidglove.sandbox.process import Process, run_to_end, sinks_for
from kidglove.sandbox.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    import threading
    from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
    from typing import Any

    from kidglove.approval.questions import Access
    from kidglove.policy.model import Policy
    from kidglove.sandbox.process import Job
    from kidglove.sandbox.results import Denial
    from kidglove.sandbox.validation import Command, Path
    from kidglove.storage.layers.snapshots import Snapshot


class Traits(Record):
    """What a front end must know of a sandbox's policy and back end."""

    is_confined: bool
    has_own_network: bool
    can_be_widened: bool  # a command may ask for access
    timeout: float | None
    output_limit: int


class Invocation(ABC):
    """One command, from the decision whether it may run until what it was granted is taken back."""

    @abstractmethod
    def start(self, **options: Any) -> Job | Result:
        """Call it once. A Result is a refusal.

        The options are those of `Sandbox.run` and `Sandbox.start`. With `interactive`, the input stays open.
        """

    @abstractmethod
    def offer(self, result: Result) -> Access | None:
        """What the command lacked, under the policies that ask on failure. It includes what it had."""

    def retry(self, result: Result) -> Invocation | None:
        """To run the command again, if the sandbox stopped it and the approver grants what it lacked."""
        return None

    def close(self) -> list[Denial]:
        """Needed only if it is never started."""
        return []

    def run(self, on_start: Callable[[Job], object] | None = None, **options: Any) -> Result:
        job = self.start(**options)
        if isinstance(job, Result):
            return job
        if on_start:
            on_start(job)
        return run_to_end(job)

    def launch(
        self, sandbox: object = None, *, stdout: int | None = None, stderr: int | None = None, **options: Any
    ) -> Process:
        """The process keeps `sandbox` from being collected."""
        try:
            sinks = sinks_for(stdout, stderr)
        except BaseException:
            self.close()
            raise
        return Process(self.start(interactive=True, **options), sandbox, sinks)


class Shell(ABC):
    """A bash whose folder, variables, functions and jobs carry over. Commands from several threads take turns."""

    @abstractmethod
    def run(
        self, command: str, seconds: float, most: int, access: Access | None, interruption: threading.Event
    ) -> Result:
        """`stdout` has at most `most` bytes of both streams. `stderr` has news of the shell, a line for each.

        To interrupt the command, at any moment, set `interruption` and call `wake`.
        """

    @abstractmethod
    def exported(self) -> tuple[str, dict[str, str]]:
        """The folder and the variables that a program would start with. They are the sandbox's own words."""

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def restart(self) -> None:
        """End the shell and its jobs. The next command starts afresh."""

    @abstractmethod
    def close(self) -> None:
        """Also ends a command that another thread is running."""


class Tunnel(ABC):
    """A connection to a socket inside. One thread may send while another receives."""

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def receive(self, seconds: float) -> bytes:
        """Empty if nothing came in time. OSError once the connection has gone."""

    @abstractmethod
    def hang_up(self) -> None:
        """Wakes a thread that is receiving."""

    @abstractmethod
    def close(self) -> None: ...


class Handle(ABC):
    """Safe to share between threads. A method without a description is as `Sandbox` has it."""

    id: str

    @property
    def policy(self) -> Policy | None:
        """If this end knows it."""
        return None

    @property
    @abstractmethod
    def workspace(self) -> str: ...

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @property
    @abstractmethod
    def ended(self) -> str | None:
        """Why, if it is known to have ended."""

    @property
    @abstractmethod
    def has_lost_memory(self) -> bool:
        """Whether it last started from a snapshot whose saved processes could not be restored."""

    # Commands and files

    @abstractmethod
    def invoke(self, command: Command, cwd: Path | None = None, access: Access | None = None) -> Invocation:
        """A person may be asked, now or when the invocation starts."""

    @abstractmethod
    def open_shell(self, capacity: int) -> Shell:
        """It keeps at most `capacity` bytes of a command's output."""

    @abstractmethod
    def read_file(self, path: Path, user: str | int | None = None, most: int | None = None) -> bytes: ...

    @abstractmethod
    def read_pieces(self, path: Path, user: str | int | None = None) -> Generator[bytes]: ...

    def write_file(self, path: Path, content: bytes, user: str | int | None = None) -> None:
        self.write_pieces(path, [content], user)

    @abstractmethod
    def write_pieces(
        self, path: Path, pieces: Iterable[bytes], user: str | int | None = None, mode: int | None = None
    ) -> None:
        """The file has its mode before it has any content."""

    @abstractmethod
    def act(self, action: str, path: Path, user: str | int | None = None, depth: int = 1) -> bytes:
        """Init's "stat", "list" or "make_folder". The result is for an EntryReader, with absolute paths."""

    @abstractmethod
    def publish(self, port: int, host_port: int) -> int: ...

    # A desktop. Its own programs and connections are exempt from the takeover lock.

    @abstractmethod
    def start_program(self, argv: Sequence[str], env: Mapping[str, str]) -> Job | Result:
        """A program of kidglove's choosing, confined like any command. A Result is a server's refusal."""

    @abstractmethod
    def connect(self, address: str) -> Tunnel:
        """To a Unix socket."""

    @abstractmethod
    def home_and_path(self) -> tuple[str, str]:
        """$HOME and $PATH, as a command gets them."""

    @abstractmethod
    def authorities(self) -> bytes:
        """The certificates that commands trust beyond the system's, each as a line of Base64."""

    @property
    @abstractmethod
    def takeover_reason(self) -> str | None: ...

    @abstractmethod
    def lock(self, reason: str) -> None:
        """Take the takeover lock: refuse commands, files and snapshots for this reason, until `unlock`."""

    @abstractmethod
    def end_processes(self, spared: Sequence[int]) -> bool:
        """While locked: end all but the jobs of these numbers. False if one could not be ended."""

    @abstractmethod
    def unlock(self) -> None: ...

    @abstractmethod
    def log_takeover(self, *, is_over: bool) -> None: ...

    @property
    def live_folder(self) -> str | None:
        """The folder of this machine under which its steps are kept."""
        return None

    # Its life

    @abstractmethod
    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot: ...

    @abstractmethod
    def reset(self, snapshot: Snapshot | str | None = None) -> None: ...

    @abstractmethod
    def fork(self) -> Handle: ...

    @abstractmethod
    def diff(self) -> bytes: ...

    @abstractmethod
    def apply(self, paths: Sequence[Path]) -> list[str]: ...

    @abstractmethod
    def close(self) -> list[Denial]: ...

    def abandon(self) -> None:
        """`close`, for a finalizer, which may run in the midst of anything."""
        self.close()
