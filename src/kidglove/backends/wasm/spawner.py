"""The fork server, which has wasmtime loaded, and the spawner that it forks for each sandbox."""

from __future__ import annotations

import errno
import fcntl
import gc
import os
import select
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from kidglove.backends.wasm import python
from kidglove.backends.wasm.folders import Folders
from kidglove.backends.wasm.runner import Runner, limit_file_size
from kidglove.backends.wasm.runtime import Runtime
from kidglove.backends.wasm.settings import Settings
from kidglove.core import monitor, wire
from kidglove.core.linux import privileges
from kidglove.core.linux.syscall import memfd_create, pidfd_open, syscall
from kidglove.core.posix import close_from, signal, socket

_CLONE_PARENT = 0x8000


def main() -> None:
    close_from(3)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    client = pidfd_open(os.getppid())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    runtime = Runtime()
    gc.freeze()
    while client not in select.select([requests.fileno(), client], [], [])[0]:
        try:
            controls = wire.receive_descriptors(requests, 1)
        except EOFError:
            break
        for descriptor in controls:
            control = socket.socket(fileno=descriptor)
            with suppress(OSError, EOFError):  # Closing the socket tells the client.
                settings = Settings.decode(wire.receive(control))
                runtime.python(settings.python)  # once for all sandboxes
                if os.fork() == 0:
                    requests.close()
                    _exit_after(lambda: _become_init(control, settings, runtime))  # noqa: B023 - it is called at once
            control.close()
    os._exit(0)


def _exit_after(work: Callable[[], int | None]) -> NoReturn:
    status = 125
    try:
        status = work() or 0
    except BaseException as error:
        os.write(2, f"kidglove: cannot start a process: {error}\n".encode(errors="replace"))
    finally:
        os._exit(status)


def _become_init(control: socket.socket, settings: Settings, runtime: Runtime) -> None:
    """The client is told the spawner's id and given its descriptors, which its plan then hands to init."""
    try:
        privileges.drop_all()
        privileges.die_with_parent()
        if settings.processors:
            os.sched_setaffinity(0, settings.processors)
        spawner = _Spawner(settings, runtime, Folders(settings.folders, settings.links))
    except OSError as error:
        wire.send(control, str(error).encode(errors="replace"))
        return
    inits_end, channel = wire.pair()
    if not (pid := os.fork()):
        for each in (control, inits_end):
            each.close()
        _exit_after(lambda: spawner.serve(channel))
    wire.send(control, b"%d" % pid, inits_end.fileno(), spawner.memory_hits)
    os.dup2(control.fileno(), 0)
    argv = monitor.command()
    os.execve(argv[0], argv, {})


class _Spawner:
    """Unlike init elsewhere, it has the client's own view of files. So it serves only what is known to be safe here."""

    def __init__(self, settings: Settings, runtime: Runtime, folders: Folders) -> None:
        self.memory_hits = memfd_create("memory hits")
        self._settings, self._runtime, self._folders = settings, runtime, folders
        self._runners: list[int] = []

    def serve(self, init: socket.socket) -> None:
        privileges.die_with_parent()
        with suppress(EOFError):
            while True:
                request, streams = wire.receive_with(init, 3)
                try:
                    answer = wire.record(self._start(*wire.records(request), streams=streams), 0)
                except OSError as error:
                    answer = wire.record(0, error.errno or errno.EIO)
                for stream in streams:
                    os.close(stream)
                wire.send(init, answer)

    def _start(self, *request: list[bytes], streams: list[int]) -> int:
        (name, _, *arguments), _, argv, variables = request
        if len(streams) < 3:
            raise OSError(errno.EMFILE, "too many commands")
        if name in (b"read", b"write"):
            os.chdir(arguments[0])
            return self._fork(lambda: self._transfer(name, arguments[1]), streams)
        if name != b"run":
            raise OSError(errno.ENOTSUP, "not on this back end")
        self._runners = [pid for pid in self._runners if os.path.exists(f"/proc/{pid}")]
        if self._settings.pids and len(self._runners) >= self._settings.pids:
            raise OSError(errno.EAGAIN, "too many processes")
        os.chdir(arguments[1])
        os.close(self._folders.folder_at(os.getcwd()).handle)  # A folder that is not granted is not there.
        if argv[0] in python.NAMES:
            self._runtime.python(self._settings.python)  # It may have been built since the start.
        runner = Runner(self._settings, self._runtime, self._folders, self._note_memory_hit)
        environment = dict(each.partition(b"=")[::2] for each in variables)
        self._runners.append(self._fork(lambda: runner.run(argv, environment), streams))
        return self._runners[-1]

    def _fork(self, work: Callable[[], int | None], streams: list[int]) -> int:
        """The child is init's, and not ours. This process has one thread, so Python need not be told of the fork."""

        def start() -> int | None:
            privileges.die_with_parent()
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            if os.isatty(1):
                fcntl.ioctl(1, termios.TIOCSCTTY, 0)
            first = 3
            for kept in sorted(
                [self.memory_hits, *self._runtime.descriptors, *(each.handle for each in self._folders.all)]
            ):
                os.closerange(first, kept)
                first = kept + 1
            close_from(first)
            return work()

        return syscall("clone", _CLONE_PARENT | signal.SIGCHLD) or _exit_after(start)

    def _transfer(self, name: bytes, path: bytes) -> None:
        limit_file_size(self._settings.largest_file)
        self._folders.transfer(path, is_writing=name == b"write")

    def _note_memory_hit(self) -> None:
        """Init asks only whether the number has grown."""
        os.pwrite(self.memory_hits, b"hits %d\n" % time.monotonic_ns(), 0)
