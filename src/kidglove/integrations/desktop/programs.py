"""The desktop's own programs in the sandbox."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kidglove.errors import SandboxError
from kidglove.integrations.desktop.needs import PACKAGES, SEARCH_PATH
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.process import Process
from kidglove.sandbox.results import Result
from kidglove.text import printable

DISPLAY = ":1"
TIMEOUT = 60.0
_NOT_FOUND = 127
_LONGEST_COMPLAINT = 400


class Program:
    """Its command line is kidglove's, so it is not judged, timed or logged. It is confined like any command."""

    def __init__(
        self,
        handle: Handle,
        name: str,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
    ) -> None:
        self.name = name
        self._said = b""
        self._spoke = threading.Event()
        # With no home, it reads no settings that the agent has left there.
        variables = {"DISPLAY": DISPLAY, "PATH": SEARCH_PATH, "HOME": "/nonexistent", "LANG": "C.UTF-8", **(env or {})}
        job = handle.start_program(argv, variables)
        if isinstance(job, Result):
            raise SandboxError(f"the server refused to run {name}: {'; '.join(each.reason for each in job.denials)}")
        self.number = job.number
        self._job, self._process = job, Process(job)
        threading.Thread(target=self._drain, name="kidglove-desktop", daemon=True).start()
        with suppress(BrokenPipeError):
            self._process.write(stdin)
        self._process.close_stdin()

    @property
    def is_running(self) -> bool:
        return not self._job.sandbox_ended and self._process.poll() is None

    def await_output(self) -> None:
        """The display server and the window manager each print a line once they are ready."""
        if not self._spoke.wait(TIMEOUT) or not self.is_running:
            raise self.failure()

    def failure(self) -> SandboxError:
        """Ends it, and says why it did not start."""
        self.kill()
        if self._job.sandbox_ended:
            return SandboxError(self._job.sandbox_ended)
        if self._process.wait(TIMEOUT).exit_code == _NOT_FOUND:
            absent = next((name for name in PACKAGES if f"{name}: ".encode() in self._said), self.name)
            return SandboxError(f"{absent} is not in the sandbox: apt-get install {PACKAGES[absent]}")
        said = " ".join(self._said.decode(errors="replace").split())
        return SandboxError(f"{self.name} did not start: {printable(said) or 'it gave no reason'}")

    def kill(self) -> None:
        self._process.kill()

    def _drain(self) -> None:
        with suppress(SandboxError, OSError):
            for stream, data in self._process.output():
                if stream == "stdout":
                    self._spoke.set()
                else:
                    self._said = (self._said + data)[-_LONGEST_COMPLAINT:]
        self._spoke.set()
