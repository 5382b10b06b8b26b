"""A persistent shell for a model."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from kidglove.errors import SandboxError
from kidglove.integrations.bash import calls, driver, schema, wording
from kidglove.integrations.bash.driver import State
from kidglove.integrations.bash.shell import Shell
from kidglove.policy.layers import NEVER, ON_FAILURE
from kidglove.policy.units import parse_duration
from kidglove.sandbox import validation
from kidglove.sandbox.local.invocation import Invocation

if TYPE_CHECKING:
    from kidglove.approval.questions import Access
    from kidglove.sandbox.results import Result
    from kidglove.sandbox.sandbox import Sandbox

LONGEST_COMMAND = 4 << 20  # bytes


class BashTool:
    """One bash in a sandbox, whose folder, variables, functions and jobs carry over from command to command.

    Safe to share between threads: commands take turns. Closing it ends its processes, and leaves the sandbox open.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: float | str = 120, max_output: int = 30_000) -> None:
        if type(max_output) is not int or max_output <= 0:
            raise ValueError("max_output is a whole number of bytes, more than zero")
        runtime = sandbox._handle.runtime
        self._sandbox = sandbox
        self._ceiling = runtime.limits.timeout or float("inf")
        self._timeout = self._seconds(timeout)
        self._max_output = min(max_output, runtime.limits.output or max_output)
        self._is_confined = runtime.context.backend.isolates
        self._approval = runtime.policy.approval
        self._lock = threading.Lock()
        self._shell: Shell | None = None
        self._started: list[Shell] = []  # One that was replaced may still have jobs.
        self._interruption = threading.Event()  # of the call whose turn it is, or last was
        self._is_closed = False

    def run(self, command: str, *, timeout: float | str | None = None, access: Access | None = None) -> Result:
        """`stdout` has both of the command's streams, in order and cut in the middle. `stderr` has news of the shell.

        A timeout ends the command's processes, and keeps the shell and its earlier jobs.
        """
        return self._run(command, timeout, access)

    def interrupt(self) -> None:
        """End the command that another thread is running, as a timeout would, with the exit code 130."""
        self._interruption.set()
        for shell in self._started:
            shell.wake()

    def restart(self) -> None:
        """End the shell and its jobs. The next command starts afresh in the workspace."""
        with self._lock:
            self._shell = None
            self._kill_all()

    def describe(self, result: Result) -> str:
        """The text for a model: output, status, limits, refusals and what to do instead."""
        return wording.describe(result, may_ask=self._may_ask)

    def definition(self, api: str) -> dict[str, Any]:
        """The entry for `tools`. `api` is "anthropic", "openai" (Responses) or "openai-chat"."""
        about = wording.about(self._timeout, self._max_output, is_confined=self._is_confined, may_ask=self._may_ask)
        return schema.definition(api, about, may_ask=self._may_ask)

    def call(self, tool_call: object) -> dict[str, Any]:
        """Carry out a model's call, given as an SDK object or a dict, and return what to send back."""
        return calls.answer(self, tool_call)

    def close(self) -> None:
        """Also ends a command that another thread is running."""
        self._is_closed = True
        self._kill_all()

    def __enter__(self) -> BashTool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _may_ask(self) -> bool:
        return self._is_confined and self._approval not in (NEVER, ON_FAILURE)

    def _seconds(self, timeout: float | str) -> float:
        try:
            seconds = parse_duration(timeout)
        except ValueError as error:
            raise ValueError(f"timeout: {error}") from None
        if not seconds:
            raise ValueError("timeout: it must be more than zero")
        return min(seconds, self._ceiling)

    def _run(
        self,
        command: str,
        timeout: float | str | None,
        access: Access | None,
        most: int | None = None,
        interruption: threading.Event | None = None,
    ) -> Result:
        """A caller that sets its own `interruption` before it calls `interrupt` cannot be too early."""
        if not isinstance(command, str):
            raise TypeError(f"the command must be a string, not {type(command).__name__}")
        script = validation.encoded(command, "the command")
        if len(script) > LONGEST_COMMAND:
            raise ValueError(f"the command is longer than {LONGEST_COMMAND >> 20} MiB: write large files in parts")
        seconds = self._timeout if timeout is None else self._seconds(timeout)
        with self._lock:
            self._check_open()
            self._interruption = interruption or threading.Event()
            notes: list[str] = []
            folder = self._shell.state.folder if self._shell else None
            invocation: Invocation | None = Invocation(self._sandbox, command, cwd=folder, access=access)
            while invocation:
                with invocation:
                    if invocation.refusal:
                        return invocation.refusal
                    shell = self._shell_for(invocation, notes)
                    folder = folder or shell.state.folder
                    try:
                        result = self._take(invocation, shell, folder, script, seconds, most or self._max_output, notes)
                    finally:
                        if not invocation.lasts:
                            self._discard(shell)
                    invocation = None if self._interruption.is_set() else invocation.retry(result)
                    notes += [wording.RETRIED] * bool(invocation)
            return result._replace(stderr_bytes="".join(f"{note}\n" for note in notes).encode())

    def _take(
        self,
        invocation: Invocation,
        shell: Shell,
        folder: str,
        script: bytes,
        seconds: float,
        most: int,
        notes: list[str],
    ) -> Result:
        if shell.state.folder != folder:  # as after a first try that changed it
            shell.take_over(State(folder), [])
        if shell.state.folder != folder:  # The command was meant, and judged, for that folder alone.
            notes.append(wording.folder_lost(folder, shell.state.folder))
            return invocation.finish(1, b"", None)
        outcome = shell.run(script, seconds, most, is_cancelled=self._interruption.is_set)
        if not invocation.lasts:
            notes.append(wording.TEMPORARY if invocation.is_sandboxed else wording.OUTSIDE)
        elif shell.has_ended:
            notes.append(wording.ENDED)
        if outcome.limit == "timeout":
            notes.append(wording.timed_out(seconds, is_ceiling=seconds >= self._ceiling))
        result = invocation.finish(outcome.status, driver.as_a_script_says_it(outcome.output), outcome.limit)
        return result._replace(stdout_bytes=outcome.output)

    def _shell_for(self, invocation: Invocation, notes: list[str]) -> Shell:
        old = self._shell
        if old and old.context is invocation.context and not old.has_ended:
            return old
        shell = self._start(invocation)
        if old and not invocation.is_sandboxed:
            shell.take_over(State(old.state.folder), [])  # Variables and functions are the sandbox's own words.
        elif old:
            shell.take_over(old.whole_state(), old.first_names)
            if shell.has_ended:
                shell = self._start(invocation)
                shell.take_over(State(old.state.folder), [])
                notes.append(wording.STATE_LOST)
            elif invocation.lasts:
                notes.append(wording.REPLACED if old.has_ended else wording.MOVED)
        if invocation.lasts:
            self._shell = shell
        return shell

    def _new_shell(self, invocation: Invocation) -> Shell:
        return Shell(invocation, self._max_output)

    def _start(self, invocation: Invocation) -> Shell:
        shell = self._new_shell(invocation)
        self._started.append(shell)
        if self._is_closed:
            shell.kill()
        self._check_open()
        return shell

    def _discard(self, shell: Shell) -> None:
        self._started = [each for each in self._started if each is not shell]
        shell.kill()

    def _kill_all(self) -> None:
        started, self._started = self._started, []
        for shell in started:
            shell.kill()

    def _check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("the bash tool is closed")
