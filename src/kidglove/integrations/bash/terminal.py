"""A program on a terminal that a model types to, call by call: a REPL, a pager, or one that asks a question."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from kidglove.errors import SandboxError
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.local.shell.transcript import Clip
from kidglove.sandbox.results import Pty, Result
from kidglove.sandbox.threads import in_background

_SIZE = Pty(50, 200)
# Python's own REPL draws the whole line again after each key.
_VARIABLES = {"TERM": "xterm", "PYTHON_BASIC_REPL": "1", "NO_COLOR": "1"}
# Seconds of silence that end a wait. Output that stops in the middle of a line is taken for a prompt.
_AFTER_PROMPT = 0.3
_AFTER_LINE = 5.0
_BEFORE_TYPING = 1.0  # A program may discard what was typed before it was ready.
_GLANCE = 0.05
_LONGEST_TAIL = 64


class Terminal:
    """One thread uses it at a time, though any may close it."""

    def __init__(self, handle: Handle, command: str, folder: str, variables: Mapping[str, str], most: int) -> None:
        self._process = handle.invoke(command, folder or None).launch(env={**variables, **_VARIABLES}, pty=_SIZE)
        self._most, self._shown = most, Clip(most)
        self._changed = threading.Condition()
        self._heard = time.monotonic()
        self._tail = b""  # of the output since the last key
        self._is_new, self._is_over = True, False
        self._typist: threading.Thread | None = None
        self.has_ended = False  # and the caller has been told
        in_background("terminal", self._listen)

    def exchange(self, text: str, seconds: float, interruption: threading.Event, *, is_patient: bool) -> Result:
        """With `is_patient`, only a prompt or the program's end comes before the time is up."""
        began = time.monotonic()
        if text and self._is_new:
            self._await_silence(began + seconds, _BEFORE_TYPING, interruption)
        self._is_new = False
        with self._changed:
            self._tail, self._heard = b"", time.monotonic()
        if text:  # on a thread, since the program may never read it
            self._typist = in_background("terminal", self._type, text, self._typist)
        self._await_silence(began + seconds, seconds if is_patient else _AFTER_LINE, interruption)
        if interruption.is_set():
            self.close()
            self._process.wait()
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or not interruption.is_set())
            shown, self._shown, self.has_ended = self._shown, Clip(self._most), self._is_over
        result = self._process.wait() if self.has_ended else Result(0, b"", b"", 0.0, None, [])
        output = shown.text(self._most).replace(b"\r\n", b"\n")
        return result._replace(stdout_bytes=output, duration=time.monotonic() - began)

    def close(self) -> None:
        self._process.kill()

    def _await_silence(self, deadline: float, after_line: float, interruption: threading.Event) -> None:
        with self._changed:
            while not (self._is_over or interruption.is_set()):
                is_prompt = bool(self._tail) and not self._tail.rstrip(b"\r").removesuffix(b"\x1b[?2004l").endswith(
                    b"\n"
                )
                left = min(deadline, self._heard + (_AFTER_PROMPT if is_prompt else after_line)) - time.monotonic()
                if left <= 0:
                    return
                self._changed.wait(min(left, _GLANCE))

    def _type(self, text: str, before: threading.Thread | None) -> None:
        if before:
            before.join()
        with suppress(SandboxError, OSError):  # The listener will find that it has ended.
            self._process.write(text.encode(errors="replace"))

    def _listen(self) -> None:
        try:
            with suppress(SandboxError, OSError):  # `wait` on the process raises it again, for the caller.
                for _, data in self._process.output():
                    with self._changed:
                        self._shown.add(data)
                        self._tail, self._heard = (self._tail + data)[-_LONGEST_TAIL:], time.monotonic()
                        if self._shown.is_full:  # A flood would otherwise keep a processor busy for nothing.
                            self._changed.wait(_GLANCE / 10)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
