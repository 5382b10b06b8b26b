"""The sandbox, for synchronous code."""

from __future__ import annotations

import weakref

from kidglove.backends.registry import backend_for
from kidglove.policy.model import Policy
from kidglove.sandbox.local import transfer
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.local.invocation import Invocation
from kidglove.sandbox.local.origin import check_fit, found, origin_of
from kidglove.sandbox.local.runtime import Runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from kidglove.approval.questions import Access, Approver
    from kidglove.sandbox.process import Process
    from kidglove.sandbox.results import Denial, Pty, Result
    from kidglove.sandbox.validation import Command, Path
    from kidglove.storage.layers.snapshots import Snapshot

_LAST_PORT = 65535


class Sandbox:
    """A running sandbox. Files and background processes last until it is closed. Safe to share between threads.

    Without a `workspace` it gets an empty, throwaway one. With `review`, writes go to a layer and the host's files
    stay untouched. With `snapshot`, it starts from that one's files. With `keep_home`, the private home is the one that
    `kidglove run` keeps for this workspace, rather than a fresh one. The `approver` is called with each
    Question that the policy raises; without one, every answer is no.

    With `server`, the URL of a `kidglove serve`, it runs there, on a copy of the workspace.
    """

    def __new__(cls, *_: object, server: object = None, **__: object) -> Sandbox:
        if server is None:
            return object.__new__(cls)
        from kidglove.sandbox.remote.sandbox import RemoteSandbox

        return object.__new__(RemoteSandbox)

    def __init__(
        self,
        workspace: Path | None = None,
        policy: Policy | None = None,
        *,
        review: bool = False,
        snapshot: Snapshot | str | None = None,
        keep_home: bool = False,
        approver: Approver | None = None,
        server: str | None = None,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be a Policy, as from Policy.load(path), not {type(policy).__name__}")
        if approver is not None and not callable(approver):
            raise TypeError(f"approver must be a function that takes a Question, not {type(approver).__name__}")
        policy = policy or _DEFAULT_POLICY
        backend = backend_for(policy)
        origin = origin_of(workspace, policy, backend, keep_home=keep_home, review=review, snapshot=snapshot)
        self._adopt(Runtime(backend, policy, origin, approver))

    def _adopt(self, runtime: Runtime) -> Sandbox:
        self._handle = LocalHandle(runtime)
        self._closer: weakref.finalize[..., Sandbox] = weakref.finalize(self, runtime.close)
        return self

    @property
    def workspace(self) -> str:
        """Its path, as commands see it."""
        return self._handle.runtime.workspace

    def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | str | None = None,
        setup: bool = False,
        user: str | int | None = None,
        access: Access | None = None,
    ) -> Result:
        """Run a string with bash, or a list as it is, and wait for it. `timeout` replaces the policy's.

        With `setup`, the hosts of `network.setup` are open while it runs. Such commands must come before all others.
        `access` asks the approver for more than the policy gives. A refused command has the exit code 126.
        """
        invocation: Invocation | None = self._invocation(command, cwd, access)
        while invocation:
            result = invocation.run(stdin=stdin, env=env, timeout=timeout, setup=setup, user=user)
            invocation = invocation.retry(result)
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
        user: str | int | None = None,
        access: Access | None = None,
    ) -> Process:
        """Start a command with its input open. `merge_stderr` keeps both streams in order, as `2>&1` does.

        Given a file descriptor, `stdout` or `stderr` is written there instead of being collected. Keep it open
        until the command has ended.
        """
        return self._invocation(command, cwd, access).launch(
            env=env,
            timeout=timeout,
            pty=pty,
            merge_stderr=merge_stderr,
            stdout=stdout,
            stderr=stderr,
            setup=setup,
            user=user,
        )

    def _invocation(self, command: Command, cwd: Path | None, access: Access | None) -> Invocation:
        return Invocation(self, command, cwd=cwd, access=access)

    def publish(self, port: int, host_port: int | None = None) -> int:
        """Let the host reach a server inside, at 127.0.0.1. Returns the host's port: `host_port` 0 takes a free one."""
        host_port = port if host_port is None else host_port
        if not (type(port) is type(host_port) is int and 0 < port <= _LAST_PORT and 0 <= host_port <= _LAST_PORT):
            raise ValueError(f"a port is a whole number from 1 to {_LAST_PORT}")
        return self._handle.runtime.publish(port, host_port)

    def read_file(self, path: Path, *, user: str | int | None = None) -> bytes:
        """Read a file as a command would see it. A relative path starts at the workspace."""
        return transfer.read(self._handle.runtime.context, path, account=self._handle.runtime.account(user))

    def write_file(self, path: Path, content: bytes | str, *, user: str | int | None = None) -> None:
        """Write a file as a command could, creating the folders above it."""
        transfer.write(self._handle.runtime.context, path, content, account=self._handle.runtime.account(user))

    def snapshot(self, name: str | None = None, *, memory: bool = False) -> Snapshot:
        """Copy all that has been written, with the processes held still. A named one is kept until it is removed.

        With `memory`, on gvisor or microvm, the processes go on in every sandbox that starts from it.
        """
        return self._handle.runtime.snapshot(name, memory=memory)

    def reset(self, snapshot: Snapshot | str | None = None) -> None:
        """End every process, and go back to that snapshot's files or to those that the sandbox started with."""
        origin = self._handle.runtime.origin
        chosen = origin.snapshot if snapshot is None else found(snapshot)
        if chosen:
            check_fit(chosen, origin)
        self._handle.runtime.reset(chosen)

    def fork(self) -> Sandbox:
        """A new sandbox with this one's policy and present files, but none of its processes."""
        return self._sibling(self.snapshot())

    def _sibling(self, snapshot: Snapshot) -> Sandbox:
        return object.__new__(Sandbox)._adopt(self._handle.runtime.fork(snapshot))

    def diff(self) -> bytes:
        """In review mode: what has changed in the workspace, as a patch that `git apply` takes."""
        from kidglove.sandbox.local import reviewing

        return reviewing.diff(self._handle.runtime)

    def apply(self, paths: Sequence[Path] = ()) -> list[str]:
        """In review mode: close the sandbox, and bring its changes, or those paths, to the host.

        Returns what was left out, and why. Whatever is not applied waits for `kidglove diff`.
        """
        from kidglove.sandbox.local import reviewing

        return reviewing.apply(self._handle.runtime, paths)

    def close(self) -> list[Denial]:
        """End every process and sweep the workspace. Returns the denials that no result has reported."""
        self._closer.detach()
        return self._handle.runtime.close()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_DEFAULT_POLICY = Policy()
