"""The sandbox, for synchronous code."""

from __future__ import annotations

import weakref

from kidglove.api import transfer
from kidglove.api.core import Core
from kidglove.api.turn import Turn
from kidglove.policy.model import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from kidglove.api.process import Process
    from kidglove.api.requests import Command, Path
    from kidglove.api.results import Denial, Pty, Result
    from kidglove.approval.questions import Access, Approver

_LAST_PORT = 65535


class Sandbox:
    """A running sandbox. Files and background processes last until it is closed. Safe to share between threads.

    Without a `workspace` it gets an empty, throwaway one. With `keep_home`, the private home is the one that
    `kidglove run` keeps for this workspace, rather than a fresh one. The `approver` is called with each
    Question that the policy raises; without one, every answer is no.
    """

    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        keep_home: bool = False,
        approver: Approver | None = None,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be a Policy, as from Policy.load(path), not {type(policy).__name__}")
        if keep_home and workspace is None:
            raise ValueError("a home is kept for each workspace, so keep_home needs one")
        if approver is not None and not callable(approver):
            raise TypeError(f"approver must be a function that takes a Question, not {type(approver).__name__}")
        self._core = Core(workspace, policy or _DEFAULT_POLICY, keep_home, approver)
        self._closer = weakref.finalize(self, self._core.close)

    @property
    def workspace(self) -> str:
        """Its path, as commands see it."""
        return self._core.workspace

    def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        setup: bool = False,
        access: Access | None = None,
    ) -> Result:
        """Run a string with bash, or a list as it is, and wait for it. `timeout` replaces the policy's.

        With `setup`, the hosts of `network.setup` are open while it runs. Such commands must come before all others.
        `access` asks the approver for more than the policy gives. A refused command has the exit code 126.
        """
        turn: Turn | None = Turn(self, command, cwd=cwd, access=access)
        while turn:
            result = turn.run(stdin=stdin, env=env, timeout=timeout, setup=setup)
            turn = turn.retry(result)
        return result

    def start(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        stdout: int | None = None,
        stderr: int | None = None,
        setup: bool = False,
        access: Access | None = None,
    ) -> Process:
        """Start a command with its input open. `merge_stderr` keeps both streams in order, as `2>&1` does.

        Given a file descriptor, `stdout` or `stderr` is written there instead of being collected. Keep it open
        until the command has ended.
        """
        return Turn(self, command, cwd=cwd, access=access).launch(
            env=env, timeout=timeout, pty=pty, merge_stderr=merge_stderr, stdout=stdout, stderr=stderr, setup=setup
        )

    def publish(self, port: int, host_port: int | None = None) -> int:
        """Let the host reach a server inside, at 127.0.0.1. Returns the host's port: `host_port` 0 takes a free one."""
        host_port = port if host_port is None else host_port
        if not (type(port) is type(host_port) is int and 0 < port <= _LAST_PORT and 0 <= host_port <= _LAST_PORT):
            raise ValueError(f"a port is a whole number from 1 to {_LAST_PORT}")
        return self._core.publish(port, host_port)

    def read_file(self, path: Path) -> bytes:
        """Read a file as a command would see it. A relative path starts at the workspace."""
        return transfer.read(self._core.wing, path)

    def write_file(self, path: Path, content: bytes | str) -> None:
        """Write a file as a command could, creating the folders above it."""
        transfer.write(self._core.wing, path, content)

    def close(self) -> list[Denial]:
        """End every process and sweep the workspace. Returns the denials that no result has reported."""
        self._closer.detach()
        return self._core.close()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_DEFAULT_POLICY = Policy()
