"""One shell as its user sees it, though an exit or a grant may make it several processes in turn."""

import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from kidglove.approval.questions import Access
from kidglove.errors import SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.handle import Shell
from kidglove.sandbox.local.approvals import Approvals
from kidglove.sandbox.local.context import MountContext
from kidglove.sandbox.local.invocation import LocalInvocation
from kidglove.sandbox.local.job import LocalJob
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.local.shell import driver
from kidglove.sandbox.local.shell.bash import Bash, Outcome
from kidglove.sandbox.local.shell.driver import State
from kidglove.sandbox.results import Result
from kidglove.text import printable

_MOST_ENDED = 256  # The processes of older ones end with the sandbox.

# What a model is told.
ENDED = "The shell ended. The next command gets a new one, with the same folder and exported variables."
REPLACED = "This is a new shell, since the last one ended. Functions, options and unexported variables are gone."
STATE_LOST = "This is a new shell. The last one's variables and functions could not be carried over."
MOVED = "A grant needed a new shell, which has the same state. Earlier jobs run on, but only their process ids work."
TEMPORARY = "Access was granted once, so this ran in a temporary shell. Its jobs, `cd` and variables are not kept."
OUTSIDE = "This ran outside the sandbox, in a temporary shell without your variables or functions. Its jobs were ended."
RETRIED = "The sandbox stopped the first try. The user granted access, and the command ran again."


class PersistentShell(Shell):
    def __init__(
        self,
        runtime: Runtime,
        approvals: Approvals | None,
        capacity: int,
        *,
        folder: str = "",
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> None:
        self._runtime, self._approvals = runtime, approvals
        self._capacity = min(capacity, runtime.limits.output or capacity)
        self._first_folder, self._env, self._user = folder, env or {}, user
        self._lock = threading.Lock()
        self._current: Bash | None = None
        self._started: list[Bash] = []  # One that was replaced may still be running.
        self._ended: deque[LocalJob] = deque(maxlen=_MOST_ENDED)  # of those that have ended and left processes
        self._is_closed = False

    def run(
        self, command: str, seconds: float, most: int, access: Access | None, interruption: threading.Event
    ) -> Result:
        script = validation.script(command)
        seconds = min(seconds, self._runtime.limits.timeout or seconds)
        with self._lock:
            self._check_open()
            notes: list[str] = []
            folder = self._current.state.folder if self._current else None
            invocation: LocalInvocation | None
            invocation = LocalInvocation(self._runtime, self._approvals, command, folder or self._first_folder, access)
            while invocation:
                with invocation:
                    if invocation.refusal:
                        return invocation.refusal
                    bash = self._bash_for(invocation, notes)
                    folder = folder or bash.state.folder
                    try:
                        if self._enter(bash, folder, notes):
                            outcome = bash.run(script, seconds, most, is_cancelled=interruption.is_set)
                            result = _finished(invocation, bash, outcome, notes)
                        else:
                            result = invocation.finish(1, b"", None)
                    finally:
                        if not invocation.lasts:
                            self._discard(bash)
                    invocation = None if interruption.is_set() else invocation.retry(result)
                    notes += [RETRIED] * bool(invocation)
            return result._replace(stderr_bytes="".join(f"{note}\n" for note in notes).encode())

    def exported(self) -> tuple[str, dict[str, str]]:
        with self._lock:
            self._check_open()
            if self._current is None:
                return self._first_folder, dict(self._env)
            if self._current.has_ended:
                old, self._current = self._current, self._start(self._runtime.context)
                self._current.take_over(old.state, old.first_names)
            return self._current.state.folder, self._current.exports()

    def wake(self) -> None:
        for bash in self._started:
            bash.wake()

    def restart(self) -> None:
        with self._lock:
            self._current = None
            self._kill_all()

    def close(self) -> None:
        self._is_closed = True
        self._kill_all()

    def begin(self, state: State | None) -> None:
        """Start now, rather than with the first command, and perhaps where another shell's `state` left off."""
        self._current = self._start(self._runtime.context)
        if state:
            self._current.take_over(state, self._current.first_names)

    def state(self) -> State:
        assert self._current
        return self._current.whole_state()

    def new_bash(self, context: MountContext, folder: str) -> Bash:
        return Bash(self._runtime, context, self._capacity, folder, self._env, self._user)

    def _enter(self, bash: Bash, folder: str, notes: list[str]) -> bool:
        """The command was meant, and judged, for that folder alone."""
        if bash.state.folder != folder:  # as after a first try that changed it
            bash.take_over(State(folder), [])
        if (reached := bash.state.folder) != folder:
            why = f"The command was not run: a new shell could not enter {folder}, and began in {reached}."
            notes.append(printable(why))
        return reached == folder

    def _bash_for(self, invocation: LocalInvocation, notes: list[str]) -> Bash:
        old = self._current
        if old and old.context is invocation.context and not old.has_ended:
            return old
        bash = self._start(invocation.context)
        if old and not invocation.is_sandboxed:
            bash.take_over(State(old.state.folder), [])  # Variables and functions are the sandbox's own words.
        elif old:
            bash.take_over(old.whole_state(), old.first_names)
            if bash.has_ended:
                bash = self._start(invocation.context)
                bash.take_over(State(old.state.folder), [])
                notes.append(STATE_LOST)
            elif invocation.lasts:
                notes.append(REPLACED if old.has_ended else MOVED)
        if invocation.lasts:
            self._current = bash
        return bash

    def _start(self, context: MountContext) -> Bash:
        bash = self.new_bash(context, self._first_folder)
        for old in [each for each in self._started if each.has_ended]:  # Each holds its last output.
            self._ended += [old.job] * old.job.left_processes
            self._started = [each for each in self._started if each is not old]
        self._started.append(bash)
        if self._is_closed:
            bash.kill()
        self._check_open()
        return bash

    def _discard(self, bash: Bash) -> None:
        self._started = [each for each in self._started if each is not bash]
        bash.kill()

    def _kill_all(self) -> None:
        started, self._started = self._started, []
        for bash in started:
            bash.kill()
        with suppress(IndexError):  # Another thread may be doing the same.
            while True:
                self._ended.pop().control("kill", limit=None)

    def _check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("the bash tool is closed")


def _finished(invocation: LocalInvocation, bash: Bash, outcome: Outcome, notes: list[str]) -> Result:
    if not invocation.lasts:
        notes.append(TEMPORARY if invocation.is_sandboxed else OUTSIDE)
    elif bash.has_ended:
        notes.append(ENDED)
    result = invocation.finish(outcome.status, driver.as_a_script_says_it(outcome.output), outcome.limit)
    return result._replace(stdout_bytes=outcome.output)
