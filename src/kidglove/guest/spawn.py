"""Starting a command's first process."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import termios

from kidglove.core.linux import spawning
from kidglove.core.posix import IS_LINUX, close_from, signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    Account = tuple[int, int, tuple[int, ...]]  # user, group, further groups

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
# Without a few descriptors of its own, the guest could neither hear a request to kill nor carry it out.
_SPARE_DESCRIPTORS = 16


class Spawner:
    """`confine` runs in each child, on back ends where the guest is not itself confined."""

    def __init__(self, confine: Callable[[], None] | None, oom_score: int | None) -> None:
        self.preload = b""  # a library for every command
        self.must_interrupt = False  # whether terminals leave Ctrl-C to us
        self._confine = confine
        self._oom_score = oom_score
        self._own_oom_score = b"" if oom_score is None else os.pread(oom_score, 16, 0)
        self._last_descriptor = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS

    def command(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        streams: list[int],
        terminal: int,
        account: Account | None = None,
    ) -> int:
        """Start it in the current folder and a session of its own, and return its process id."""
        self.require_room(streams)
        if self.preload:
            env[b"LD_PRELOAD"] = (self.preload + b" " + env.get(b"LD_PRELOAD", b"")).strip()
        search_path = env.get(b"PATH", b"/usr/bin:/bin")
        program = _find(argv[0], search_path)
        if program is None and argv[:2] == [b"bash", b"-c"]:  # as in an image made of BusyBox
            argv = [b"sh", *argv[1:]]
            program = _find(argv[0], search_path)
        # Children inherit the score, so when memory runs out the kernel kills one of them and not the guest.
        self._set_oom_score(b"1000")
        try:
            if program and terminal < 0 and not (self._confine or account):
                try:
                    return _spawn(program, argv, env, streams)
                except (OSError, NotImplementedError):
                    pass  # The slower way below explains the failure, and runs a script that lacks `#!`.
            return self.fork(lambda: _execute(program, argv, env, account), streams, terminal)
        finally:
            self._set_oom_score(self._own_oom_score)

    def fork(self, work: Callable[[], object], streams: list[int], terminal: int = -1) -> int:
        """Do `work` in a confined child that holds only `streams`, as descriptors 0, 1 and 2."""
        pid = os.fork()
        if pid:
            return pid
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            if terminal >= 0:
                fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            if self._confine:
                self._confine()
            self.close_the_rest()
            work()
            os._exit(0)
        except BaseException as error:
            os.write(2, f"kidglove: cannot start a process: {error}\n".encode(errors="replace"))
        finally:
            os._exit(125)

    def require_room(self, streams: list[int]) -> None:
        if max(streams) > self._last_descriptor:
            raise OSError(errno.EMFILE, "too many commands")

    def close_the_rest(self) -> None:
        close_from(3)

    def _set_oom_score(self, score: bytes) -> None:
        if self._oom_score is not None:
            os.pwrite(self._oom_score, score, 0)


def _spawn(program: bytes, argv: list[bytes], env: dict[bytes, bytes], streams: list[int]) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
    try:
        return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON)
    except NotImplementedError:
        if not IS_LINUX:
            raise
    return spawning.spawn(program, argv, env, streams, _IGNORED_BY_PYTHON)


def _find(name: bytes, search_path: bytes) -> bytes | None:
    if b"/" in name:
        return name
    for mode in (os.X_OK, os.F_OK):
        for folder in search_path.split(b":"):
            candidate = (folder or b".") + b"/" + name
            if os.access(candidate, mode) and not os.path.isdir(candidate):
                return candidate
    return None


def become(account: Account) -> None:
    user, group, groups = account
    os.setgroups(groups)
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)  # With user 0 go all capabilities.


def _execute(program: bytes | None, argv: list[bytes], env: dict[bytes, bytes], account: Account | None) -> NoReturn:
    if account:
        for stream in range(3):  # so that it can open /dev/stdout
            if not os.path.samestat(os.fstat(stream), os.stat(os.devnull)):
                try:
                    os.fchown(stream, account[0], -1)
                except PermissionError:
                    pass  # gVisor lets no pipe change hands.
        become(account)
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    status, reason = _NOT_FOUND, "command not found"
    if program:
        try:
            try:
                os.execve(program, argv, env)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve(b"/bin/sh", [b"sh", program, *argv[1:]], env)
        except OSError as error:
            status = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE
            reason = os.strerror(error.errno or 0)
    name = "".join(char if char.isprintable() else "?" for char in os.fsdecode(argv[0]))
    os.write(2, f"kidglove: {name}: {reason}\n".encode())
    os._exit(status)
