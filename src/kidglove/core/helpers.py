"""Starting kidglove's own Python helpers, such as the proxy."""

from __future__ import annotations

import _thread
import os
import select
import sys

from kidglove.core import wire
from kidglove.core.posix import signal, socket
from kidglove.errors import SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

PACKAGE_PARENT = os.path.abspath(__file__).rsplit("/", 3)[0]


def least_environment() -> dict[str, str]:
    """The least that this interpreter needs to start."""
    names = ["LD_LIBRARY_PATH", "PYTHONHOME"]
    if sys.getfilesystemencoding() != "utf-8":
        names += ["LC_ALL", "LC_CTYPE", "LANG"]  # both sides must spell file names alike
    return {name: os.environ[name] for name in names if name in os.environ}


def spawn_in_session(argv: list[str], env: Mapping[str, str], **options: Any) -> int:
    """`os.posix_spawn`, into a session of its own. That keeps the terminal, and Ctrl-C, away from it."""
    try:
        return os.posix_spawn(argv[0], argv, env, setsid=True, **options)
    except NotImplementedError:  # a Python that was built against an old C library, as conda's is
        # It forks only for a group's leader, so the process id holds.
        program = "/bin/setsid" if os.path.exists("/bin/setsid") else "/usr/bin/setsid"
        return os.posix_spawn(program, [program, *argv], env, **options)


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
        os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> int:
        """Return its process id without waiting for it to be ready."""
        with self._lock:
            self._running()
            return self._pid

    def await_end(self, pid: int) -> None:
        """For a moment. One that is dying may have closed some of its descriptors, and not yet this one."""
        with self._lock:
            if self._channel is not None and pid == self._pid:
                poller = select.poll()
                poller.register(self._channel, select.POLLIN)
                if poller.poll(1000):
                    self._reap()

    def send(self, *descriptors: int) -> None:
        with self._lock:
            try:
                wire.send_descriptors(self._running(), *descriptors)
            except ConnectionError:
                self._reap()
                wire.send_descriptors(self._running(), *descriptors)

    def _running(self) -> socket.socket:
        account = (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), *os.getgroups())
        if self._channel is not None and account != self._account:
            self._channel.shutdown(socket.SHUT_RDWR)  # It would go on with the rights that we have given up.
            self._reap()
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
                self._pid = spawn_in_session(argv, env, file_actions=streams, setsigmask=(), setsigdef=_RESETTABLE)
            except OSError as error:
                ours.close()
                raise SandboxError(f"cannot start a Python interpreter for the sandbox: {error}") from None
            finally:
                theirs.close()
            self._channel = ours
        return self._channel

    def _reap(self) -> None:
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
        """A forked client gets a child of its own, so that its sandboxes end with it."""
        self._lock = _thread.allocate_lock()
        self._forget()


# Signals that the client ignores would otherwise stay ignored.
_RESETTABLE = tuple({*range(1, 32)} - {signal.SIGKILL, signal.SIGSTOP})
