"""This process's zygote. The module is small, so that a command line can start one before it loads the rest."""

from __future__ import annotations

import _thread
import os

from kidglove.backends.launcher import interpreter, wire
from kidglove.backends.launcher.wire import CLOSE, LAUNCH, MAKE_SPARE
from kidglove.errors import SandboxError
from kidglove.guest.lean import signal, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Child:
    """A fresh interpreter that takes descriptors on its standard input.

    It is started on first use, and again if it has died or this process has become another user.
    """

    def __init__(self, command: Callable[[], tuple[list[str], dict[str, str]]]) -> None:
        self._command = command
        self._lock = _thread.allocate_lock()
        self._channel: socket.socket | None = None
        self._pid = 0
        self._account: tuple[int, ...] = ()
        self._has_launched = False
        os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> int:
        """Return its process id without waiting for it to be ready."""
        with self._lock:
            self._running()
            return self._pid

    def send(self, *descriptors: int, word: bytes = LAUNCH) -> None:
        with self._lock:
            try:
                wire.send_descriptors(self._running(), *descriptors, word=word)
            except ConnectionError:
                self._bury()
                wire.send_descriptors(self._running(), *descriptors, word=word)

    def close_slowly(self, descriptor: int) -> None:
        """The last close of an inotify instance waits for the kernel for some 10 ms. Let the zygote do that."""
        self._send_if_running(CLOSE, descriptor)
        os.close(descriptor)

    def expect_first(self) -> None:
        """Call once a launch is sure to follow. The first one's keeper is then forked while its plan is being made."""
        if not self._has_launched:
            self._send_if_running(MAKE_SPARE)

    def expect_more(self) -> None:
        """Call after a launch. From the second on, the zygote keeps a spare keeper."""
        if self._has_launched:
            self._send_if_running(MAKE_SPARE)
        self._has_launched = True

    def _send_if_running(self, word: bytes, *descriptors: int) -> None:
        with self._lock:
            try:
                if self._channel:
                    wire.send_descriptors(self._channel, *descriptors, word=word)
            except OSError:
                pass

    def _running(self) -> socket.socket:
        account = (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), *os.getgroups())
        if self._channel is not None and account != self._account:
            self._channel.shutdown(socket.SHUT_RDWR)  # It would go on with the rights that we have given up.
            self._bury()
        if self._channel is None:
            self._account = account
            ours, theirs = wire.pair(socket.SOCK_SEQPACKET)
            try:
                argv, env = self._command()
                streams = [
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ]
                self._pid = interpreter.spawn_in_session(
                    argv, env, file_actions=streams, setsigmask=(), setsigdef=_RESETTABLE
                )
            except OSError as error:
                ours.close()
                raise SandboxError(f"cannot start a Python interpreter for the sandbox: {error}") from None
            finally:
                theirs.close()
            self._channel = ours
        return self._channel

    def _bury(self) -> None:
        self._forget()
        try:
            os.waitpid(self._pid, 0)
        except ChildProcessError:
            pass

    def _forget(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _after_fork(self) -> None:
        """A forked owner gets a child of its own, so that its sandboxes end with it."""
        self._lock = _thread.allocate_lock()
        self._forget()


# Signals that the owner ignores would otherwise stay ignored in every command.
_RESETTABLE = tuple({*range(1, 32)} - {signal.SIGKILL, signal.SIGSTOP})

zygote = Child(interpreter.command)
