"""The zygote, which has wasmtime loaded, and the supervisor that it forks for each sandbox."""

from __future__ import annotations

import errno
import gc
import mmap
import os
import select
from typing import TYPE_CHECKING, Any

from kidglove.backends.launcher import door
from kidglove.backends.wasm import python
from kidglove.backends.wasm.folders import Folders
from kidglove.backends.wasm.plan import Plan
from kidglove.backends.wasm.runner import Runner, limit_file_size
from kidglove.backends.wasm.runtime import Runtime
from kidglove.core import wire
from kidglove.core.linux import privileges
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.posix import close_from, signal, socket
from kidglove.guest import files, processes
from kidglove.guest.confinement import close_all_but
from kidglove.guest.server import Server
from kidglove.guest.spawn import Spawner
from kidglove.guest.watchdog import Watchdog

if TYPE_CHECKING:
    from kidglove.guest.link import Link
    from kidglove.guest.spawn import Account

# wasmtime caps each program's memory. The watchdog holds all of them together, with this much for wasmtime itself.
_RUNTIME_MEMORY = 256 << 20
_CONTROLS = ("kill", "kill_all", "signal", "resize", "require_line_mode", "stop_forwarding", "usage")


def main() -> None:
    close_from(3)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    owner = pidfd_open(os.getppid())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    runtime = Runtime()
    gc.freeze()
    while owner not in select.select([requests.fileno(), owner], [], [])[0]:
        try:
            doors = wire.receive_descriptors(requests, 1)
        except EOFError:
            break
        for descriptor in doors:
            channel = socket.socket(fileno=descriptor)
            try:
                _fork_supervisor(channel, runtime, not_its=(requests.fileno(), owner))
            except (OSError, EOFError):
                pass  # Closing the door tells the owner.
            channel.close()
    os._exit(0)


def _fork_supervisor(channel: socket.socket, runtime: Runtime, not_its: tuple[int, ...]) -> None:
    plan = Plan.decode(wire.receive(channel))
    runtime.python(plan.python)  # once for all sandboxes
    if os.fork() == 0:
        try:
            for descriptor in not_its:
                os.close(descriptor)
            _supervise(channel, plan, runtime)
        finally:
            os._exit(0)


def _supervise(channel: socket.socket, plan: Plan, runtime: Runtime) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        privileges.drop_all()
        privileges.die_with_parent()
        if plan.processors:
            os.sched_setaffinity(0, plan.processors)
        folders = Folders(plan.folders, plan.links)
    except OSError as error:
        wire.send(channel, str(error).encode(errors="replace"))
        return
    spawner = _Runners(plan, runtime, folders)
    watchdog = Watchdog(plan.memory + _RUNTIME_MEMORY, None)
    counters = {"memory": lambda: watchdog.memory_hits() + spawner.memory_hits[0]}
    wire.send(channel, b"")
    server = _Supervisor(channel.fileno(), door.acceptor(channel), spawner, counters, watchdog)
    server.folders = folders
    server.serve()
    if spawner.has_children:
        processes.kill_all(processes.descendants)


class _Supervisor(Server):
    """Unlike a guest, it has the owner's own view of files. So it answers only what is known to be safe here."""

    folders: Folders

    def _answer(self, link: Link, request: dict[str, Any]) -> None:
        if request["op"] in ("read", "write"):
            self._spawner.fork(lambda: files.serve(request, self.folders), [link.descriptor, link.descriptor, 2])
        elif request["op"] in _CONTROLS:
            super()._answer(link, request)
        else:
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


class _Runners(Spawner):
    def __init__(self, plan: Plan, runtime: Runtime, folders: Folders) -> None:
        super().__init__(self._enter, None)
        self._plan = plan
        self._runtime = runtime
        self._folders = folders
        self._is_for_command = False
        self.memory_hits = memoryview(mmap.mmap(-1, 8)).cast("Q")  # shared with the runners

    @property
    def has_children(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    def command(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        streams: list[int],
        terminal: int,
        account: Account | None = None,
    ) -> int:
        self.require_room(streams)
        if self._plan.pids and self.has_children and len(processes.descendants()) >= self._plan.pids:
            raise BlockingIOError
        os.close(self._folders.folder_at(os.getcwd()).handle)  # A folder that is not granted is not there.
        if argv[0] in python.NAMES:
            self._runtime.python(self._plan.python)  # It may have been built since the start.
        runner = Runner(self._plan, self._runtime, self._folders, self._note_memory_hit)
        self._is_for_command = True
        try:
            return self.fork(lambda: os._exit(runner.run(argv, env)), streams, terminal)
        finally:
            self._is_for_command = False

    def close_the_rest(self) -> None:
        close_all_but([*self._runtime.descriptors, *(folder.handle for folder in self._folders.all)])

    def _enter(self) -> None:
        privileges.die_with_parent()
        if not self._is_for_command:  # A runner may first have a large module to cache.
            limit_file_size(self._plan.largest_file)

    def _note_memory_hit(self) -> None:
        self.memory_hits[0] += 1
