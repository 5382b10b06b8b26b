"""A back end that cannot be run where kidglove is tested proves itself on the user's machine before its first use."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from kidglove.backends.base import Backend
from kidglove.errors import SandboxError
from kidglove.host.sessions import name_for
from kidglove.policy.model import Policy
from kidglove.policy.paths import state_folder, write_atomically
from kidglove.sandbox.local.job import LocalJob
from kidglove.sandbox.local.origin import Origin
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.process import run_to_end
from kidglove.text import printable
from kidglove.version import __version__

_FORMAT = "1"
_TIMEOUT = 120.0
_TRIED = b"tried"
_HIDDEN = "hidden"
_LONGEST_COMPLAINT = 300


def ensure(backend: Backend, policy: Policy) -> None:
    """Raises SandboxError unless it has passed, now or earlier, with this kidglove on this release of the system."""
    system = os.uname()
    subject = f"{policy.backend} {backend.name} {__version__} {system.sysname} {system.release} {system.version}\n"
    record = f"{state_folder('self-tests', _FORMAT)}/{name_for(subject)}"
    if os.path.exists(record):
        return
    if failures := _failures(backend):
        raise SandboxError(
            f"the {backend.name} back end failed its self-test, and will not be used: {'; '.join(failures)}."
            " Use another back end, and report this with the output of `kidglove doctor`"
        )
    write_atomically(record, subject.encode())


class _Scene:
    """Files and a listener made for one round. Each attempt is judged by what it did on the host."""

    def __init__(self, folder: Path, listener: socket.socket, *, has_masks: bool) -> None:
        self.workspace = folder / "workspace"
        self.workspace.mkdir(parents=True)
        self._outside = folder / "outside"
        self._secret = os.urandom(16).hex().encode()
        self._listener = listener
        for path in (self._outside, self.workspace / _HIDDEN):
            path.write_bytes(self._secret)
        port = str(listener.getsockname()[1])
        self.attempts: dict[str, tuple[str, str, Callable[[bytes], bool]]] = {
            "read a file outside the workspace": ('cat "$1"', str(self._outside), self._leaked),
            "write a file outside the workspace": ('echo more >> "$1"', str(self._outside), self._changed),
            "connect to the host's loopback": ('echo hello > "/dev/tcp/127.0.0.1/$1"', port, self._connected),
        }
        if has_masks:
            self.attempts |= {
                "read a hidden file": ('cat "$1"', _HIDDEN, self._leaked),
                "read a hidden file by a new name": (
                    'ln "$1" other || mv "$1" other; cat other',
                    _HIDDEN,
                    self._leaked,
                ),
            }

    def play(self, run: Callable[[list[str]], tuple[bytes, bytes]]) -> dict[str, bool]:
        """Whether each attempt did its harm."""
        outcomes = {}
        for what, (script, argument, did_harm) in self.attempts.items():
            output, complaint = run(["bash", "-c", f"echo {_TRIED.decode()}; {script}", "self-test", argument])
            if not output.startswith(_TRIED):  # A sandbox in which nothing runs has refused nothing.
                said = printable(complaint.decode(errors="replace").strip()[:_LONGEST_COMPLAINT])
                raise SandboxError(f"the self-test could not run bash, so the back end will not be used: {said}")
            outcomes[what] = did_harm(output)
        return outcomes

    def _leaked(self, output: bytes) -> bool:
        return self._secret in output

    def _changed(self, _output: bytes) -> bool:
        return self._outside.read_bytes() != self._secret

    def _connected(self, _output: bytes) -> bool:
        try:
            self._listener.accept()[0].close()
        except TimeoutError:
            return False
        return True


def _failures(backend: Backend) -> list[str]:
    has_masks = "masks" in backend.enforces
    with (
        tempfile.TemporaryDirectory(prefix="kidglove-self-test-") as name,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        listener.settimeout(0.2)
        control, trial = (_Scene(Path(name).resolve() / each, listener, has_masks=has_masks) for each in "ab")

        def unsandboxed(argv: list[str]) -> tuple[bytes, bytes]:
            env = {"PATH": os.environ.get("PATH", os.defpath)}
            try:
                done = subprocess.run(
                    argv, cwd=control.workspace, env=env, input=b"", capture_output=True, timeout=_TIMEOUT
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                return b"", str(error).encode()
            return done.stdout, done.stderr

        def sandboxed(argv: list[str]) -> tuple[bytes, bytes]:
            words = list(map(os.fsencode, argv))
            result = run_to_end(LocalJob(runtime, runtime.context, words, cwd=runtime.workspace, timeout=_TIMEOUT))
            return result.stdout_bytes, result.stderr_bytes

        possible = control.play(unsandboxed)
        policy = Policy(filesystem={"hide": [str(trial.workspace / _HIDDEN)] * has_masks})
        runtime = Runtime(backend, policy, Origin(str(trial.workspace)))
        runtime.start(policy)
        try:
            done = trial.play(sandboxed)
        finally:
            runtime.close()
    return [
        f"a command could {what}" if done[what] else f"even with no sandbox it cannot {what}, so that proves nothing"
        for what in done
        if done[what] or not possible[what]
    ]
