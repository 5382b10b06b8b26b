"""Joining a command in a sandbox to this process's streams, terminal and signals.

Only bytes are passed on. The command never holds the real terminal, or any other descriptor of ours.
"""

from __future__ import annotations

import os
import select
import termios
import threading
import time

from kidglove.cli.output import say
from kidglove.core import protocol
from kidglove.core.posix import pipe_without_waits, signal
from kidglove.errors import KidgloveError
from kidglove.sandbox.process import Process, Sink
from kidglove.sandbox.results import OwnShell, Pty, Result
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.approval.questions import Access
    from kidglove.sandbox.handle import Handle
    from kidglove.sandbox.process import Job

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_MOST_ANNOUNCED, _LONGEST_NOTIFICATION = 200, 250
_STALLED = 2.0  # seconds
_ANNOUNCING = 0.5  # A command that ends sooner has its denials told after its output.


class _TerminalSink(Sink):
    def __init__(self, descriptor: int) -> None:
        from kidglove.cli.escapes import EscapeFilter

        super().__init__(descriptor)
        self._filter = EscapeFilter()

    def write(self, data: bytes) -> None:
        super().write(self._filter.feed(data))


def _sink(descriptor: int) -> Sink:
    return _TerminalSink(descriptor) if os.isatty(descriptor) else Sink(descriptor)


class Relay:
    """With `capture`, output stays in the result."""

    def __init__(self, *, capture: bool) -> None:
        self._capture = capture
        self._has_terminal = not capture and os.isatty(1)
        # In a pipeline such as `| less`, the keyboard is another program's too, and must stay as it is.
        self._takes_keyboard = self._has_terminal and os.isatty(0) and _in_foreground()
        self._saved_modes: list[Any] | None = None
        self._keyboard = threading.Lock()  # held while keys are read, for the command or for a question
        self._joined = threading.Event()
        self._screen = threading.Lock()  # held while output is written, or a question is shown
        self._announcing = threading.Lock()
        self._announced: set[str] = set()
        self._is_own_shell = False
        self._job: Job | None = None
        self.offer: Access | None = None  # what the command lacked, under a policy that asks on failure
        self._interrupted, self._interrupter = pipe_without_waits()

    def run(self, handle: Handle, command: str | list[str], access: Access | None = None) -> Result:
        """Call it once."""
        # Signals are passed on by one thread that does nothing else. Those that come early wait for it.
        signals = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        signals += [signal.SIGWINCH, signal.SIGTSTP]
        arrived, notifier = os.pipe()
        os.set_blocking(notifier, False)
        signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
        for number in signals:
            signal.signal(number, lambda *_: None)

        self._is_own_shell = isinstance(command, OwnShell)
        one_stream = not self._capture and os.path.samestat(os.fstat(1), os.fstat(2))
        pty = self._has_terminal and Pty(*_terminal_size(), stdin=self._takes_keyboard, stderr=one_stream)
        sinks = {} if self._capture else {protocol.STDOUT: _sink(1), protocol.STDERR: _sink(2)}
        ended, end = os.pipe()
        try:
            invocation = handle.invoke(command, access=access)
            job = invocation.start(interactive=True, pty=pty, merge_stderr=one_stream)
            if isinstance(job, Result):  # It was refused, and its input may be meant for whatever runs next.
                return job
            process = Process(job, None, sinks, pouring=self._screen)
            self._take_keyboard()
            self._job = job
            _in_background(lambda: self._forward_signals(arrived, process))
            _in_background(lambda: self._forward_input(process, ended))
            self._joined.set()
            result = process.wait()
            self.offer = invocation.offer(result)
            return result
        finally:
            self._joined.set()
            os.close(end)
            with self._keyboard, self._announcing:
                self._job = None
                self._release_keyboard()

    def is_full_screen(self) -> bool:
        """Whether a program such as an editor or a coding agent is reading our keyboard key by key."""
        self._joined.wait()
        return bool(self._takes_keyboard and self._job and not self._job.control("require_line_mode"))

    def announce(self, message: str, said: set[str]) -> None:
        """Say it soon and add it to `said`, unless the command ends first or draws the whole screen."""
        if message in self._announced or len(self._announced) >= _MOST_ANNOUNCED:
            return
        self._announced.add(message)

        def later() -> None:
            time.sleep(_ANNOUNCING)
            if self._is_own_shell or not self.is_full_screen():
                with self._screen, self._announcing:
                    if self._job and message not in said:
                        said.add(message)
                        say(message, end="\r\n" if self._saved_modes else "\n")
            else:
                self.notify(message)

        _in_background(later)

    def notify(self, message: str) -> None:
        """Without drawing: as the window's title, a desktop notification and the bell."""
        text = printable(f"kidglove: {message}")[:_LONGEST_NOTIFICATION].replace(";", ",")
        with self._screen:
            os.write(1, f"\x1b]2;{text}\a\x1b]9;{text}\a\a".encode())

    def pause(self) -> int:
        """Keep keys from the command and its output off the screen, until `resume`.

        Returns a descriptor that becomes readable if a signal is passed on meanwhile.
        """
        self._keyboard.acquire()
        self._screen.acquire()
        while select.select([self._interrupted], [], [], 0)[0]:
            os.read(self._interrupted, 1 << 16)
        return self._interrupted

    def resume(self) -> None:
        self._screen.release()
        self._keyboard.release()

    def _forward_input(self, process: Process, ended: int) -> None:
        try:
            while ended not in select.select([0, ended], [], [])[0]:
                if not _in_foreground():
                    time.sleep(0.1)  # Reading now would stop us, though the command may never want input.
                    continue
                with self._keyboard:
                    is_ours = self._job and select.select([0], [], [], 0)[0]
                    data = os.read(0, 1 << 16) if is_ours else None
                if data == b"":
                    break
                if data:
                    process.write(data)
        finally:
            process.close_stdin()

    def _take_keyboard(self) -> None:
        if self._takes_keyboard:
            import tty

            self._saved_modes = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSANOW)

    def _release_keyboard(self) -> None:
        if self._saved_modes:
            try:
                termios.tcsetattr(0, termios.TCSADRAIN, self._saved_modes)
            except termios.error:
                pass  # The terminal has been closed.

    def _forward_signals(self, arrived: int, process: Process) -> None:
        while True:
            number = os.read(arrived, 1)[0]
            if number == signal.SIGTSTP:
                # While we are stopped nothing judges its file calls, so the command stops too.
                process.send_signal(signal.SIGSTOP)
                self._release_keyboard()
                signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
                self._take_keyboard()
                process.send_signal(signal.SIGCONT)
            elif number != signal.SIGWINCH:
                process.send_signal(number)
                if not select.select([self._interrupted], [], [], 0)[0]:
                    os.write(self._interrupter, b".")
            if number in (signal.SIGTERM, signal.SIGHUP):
                _in_background(lambda: _give_up_on_stalled_reader(1))
                _in_background(lambda: _give_up_on_stalled_reader(2))
            elif number in (signal.SIGWINCH, signal.SIGTSTP) and self._has_terminal:  # A stopped job hears no resize.
                process.resize(*_terminal_size())


def _give_up_on_stalled_reader(descriptor: int) -> None:
    """The command's status comes after its output, so a reader that takes none would keep us alive."""
    while select.select([], [descriptor], [], _STALLED)[1]:
        time.sleep(_STALLED / 10)
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for thread in threading.enumerate():
        signal.pthread_kill(thread.ident or 0, signal.SIGWINCH)  # Interrupted, the write is tried again.


def _in_background(work: Callable[[], None]) -> None:
    def quietly() -> None:
        try:
            work()
        except (KidgloveError, OSError, termios.error):
            pass  # The command or the sandbox has ended, which the main thread reports.

    threading.Thread(target=quietly, daemon=True).start()


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True  # not our controlling terminal, so there is no job control


def _terminal_size() -> tuple[int, int]:
    rows, columns = termios.tcgetwinsize(1)
    return rows or 24, columns or 80
