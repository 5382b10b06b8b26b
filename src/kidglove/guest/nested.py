"""The guest as the first process of a container, of gVisor or of a virtual machine.

One thread speaks to the bridge, and the main one is the usual server. A second process would be within reach of a
command's `kill -9 -1`.
"""

from __future__ import annotations

import _thread
import ctypes
import marshal
import os
import resource
import stat
import sys

from kidglove.core.linux import landlock, namespaces, privileges, routes
from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import syscall
from kidglove.core.posix import signal, socket
from kidglove.guest import confinement, deleted, mux, processes, relay, renames
from kidglove.guest.server import Server
from kidglove.guest.spawn import Spawner, become
from kidglove.guest.watchdog import Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_AT_NO_AUTOMOUNT = 0x800
_OWN_THREADS = 2
_MOST_DESCRIPTORS = 1 << 14


def main(reading: int = 0, writing: int = 1, on_start: Callable[[dict[str, Any]], None] | None = None) -> NoReturn:
    """`on_start` gets the settings first, and again each time that this guest goes on from saved memory."""
    try:
        channel = os.dup(reading), os.dup(writing)
        for end in (*channel, 2):  # gVisor lets commands open what /proc/1/fd leads to, if the modes allow.
            if stat.S_ISFIFO(os.fstat(end).st_mode):
                _attempt(os.fchmod, end, 0)
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1):
            os.dup2(nothing, stream)
        os.close(nothing)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # which, for a first process, means that nobody can send it
        _Guest(*channel, on_start).serve()
    except BaseException as error:
        os.write(2, f"the guest failed: {error!r}\n".encode())
    finally:
        os._exit(1)


class _Guest:
    def __init__(self, reading: int, writing: int, on_start: Callable[[dict[str, Any]], None] | None) -> None:
        self._mux = mux.Mux(reading, writing, self._hear, first=1)
        self._relay = relay.Relay(self._mux)
        self._on_start = on_start
        self._server: Server | None = None
        self._door, self._knocker = os.pipe()
        self._arrivals: list[int] = []
        self._resolver: socket.socket | None = None
        self._askers: dict[int, str] = {}
        self._can_save_deleted = True

    def serve(self) -> None:
        while self._server is None:
            self._mux.turn()
        _thread.start_new_thread(self._carry, ())  # Only now, so that it inherits the confinement.
        self._server.serve()

    def _carry(self) -> None:
        try:
            while True:
                self._mux.turn()
        except EOFError:
            pass
        except BaseException as error:
            os.write(2, f"the guest failed: {error!r}\n".encode())
        finally:
            os._exit(0)

    def _hear(self, kind: int, number: int, payload: bytes) -> None:
        if kind == mux.REQUEST:
            self._let_in(number)
        elif kind == mux.DIAL:
            self._relay.dial(number, payload)
        elif kind == mux.LISTEN:
            self._relay.listen(payload)
        elif kind == mux.DATAGRAM:
            self._answer_lookup(number, payload)
        elif kind == mux.PAUSE:
            self._mux.is_paused = True
            obstacle = b"" if self._can_save_deleted else deleted.in_use()
            self._mux.send(mux.PAUSED, any(not each.dead for each in processes.descendants()), obstacle)
        else:
            self._mux.is_paused = False
            self._mux.send(mux.READY, 0, self._start(marshal.loads(payload)) if kind == mux.START else b"")

    def _start(self, settings: dict[str, Any]) -> bytes:
        """Returns what failed."""
        self._can_save_deleted = settings.get("can_save_deleted", True)
        try:
            if self._on_start:
                self._on_start(settings)
            if self._server:
                self._server.disown_commands()
                self._mux.forget_streams()
            else:
                self._wire(settings)
                self._server = _confined_server(settings, self._door, self._next_arrival)
            for where in settings["listeners"]:
                self._relay.listen(where)
        except OSError as error:
            return str(error).encode(errors="replace")
        return b""

    def _wire(self, settings: dict[str, Any]) -> None:
        # A runtime may have done these already, and forbid them. Nothing but convenience depends on them.
        _attempt(namespaces.bring_up_loopback)
        _attempt(write_setting, "/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
        _attempt(socket.sethostname, settings["host_name"])
        if settings["name_pool"]:
            routes.add_loopback_network(settings["name_pool"])
            self._resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            self._resolver.bind((relay.RESOLVER[0].encode(), relay.RESOLVER[1]))
            self._resolver.setblocking(False)
            self._mux.watched[self._resolver.fileno()] = self._pass_lookup
        for network in settings["local_networks"]:
            if not _attempt(routes.route_to_self, network):  # gVisor takes addresses, but no routes
                _attempt(routes.add_loopback_network, network)

    def _let_in(self, number: int) -> None:
        try:
            ours, servers = socket.socketpair()
        except OSError:
            self._mux.accept(None, number)
            return
        self._mux.accept(ours, number)
        self._arrivals.append(servers.detach())
        os.write(self._knocker, b".")

    def _next_arrival(self) -> int:
        os.read(self._door, 1)
        return self._arrivals.pop(0)

    def _pass_lookup(self) -> None:
        assert self._resolver
        try:
            question, (address, port) = self._resolver.recvfrom(relay.LARGEST_DATAGRAM)
        except OSError:
            return
        if not self._mux.is_congested:
            self._askers[port] = address
            self._mux.send(mux.DATAGRAM, port, question)

    def _answer_lookup(self, port: int, answer: bytes) -> None:
        if self._resolver and port in self._askers:
            _attempt(self._resolver.sendto, answer, (self._askers[port].encode(), port))


def _confined_server(settings: dict[str, Any], door: int, accept: Callable[[], int]) -> Server:
    sys.meta_path.clear()
    if os.getpid() != 1:
        raise OSError("the guest must be the first process, or commands could end it")
    try:
        oom_score: int | None = os.open("/proc/self/oom_score_adj", os.O_RDWR)
    except OSError:
        oom_score = None
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63, _MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    confinement.lower_limit(resource.RLIMIT_FSIZE, settings["largest_file"])
    confinement.lower_limit(resource.RLIMIT_NPROC, settings.get("most_tasks") and settings["most_tasks"] + _OWN_THREADS)
    processes.marks.limit = settings.get("marking_limit", processes.marks.limit)
    if account := settings.get("account"):
        privileges.drop_all(but=privileges.TO_CHANGE_USER)
        become(account)
    privileges.refuse_tracing()
    abi = landlock.abi() if settings["landlock_rules"] else 0
    ruleset = confinement.ruleset(abi, settings["landlock_rules"], _handle) if abi >= landlock.ABI_MOVE else None
    confinement.confine(settings["capabilities"], ruleset, settings["seccomp"])

    memory, pids = settings["watched_memory"], settings["watched_pids"]
    watchdog = Watchdog(memory, pids) if memory or pids else None
    counters = {"memory": watchdog.memory_hits, "pids": watchdog.pids_hits} if watchdog else {}
    spawner = Spawner(None, oom_score)
    if settings.get("statx_shim") and not _attempt(
        syscall, "statx", 0, b"/", _AT_NO_AUTOMOUNT, 0, ctypes.create_string_buffer(256)
    ):
        spawner.preload = settings["statx_shim"]
        spawner.must_interrupt = True  # A gVisor that is so old has this fault too.
    listener = renames.listen(settings["layered"], spawner) if settings.get("layered") else None
    return Server(
        door,
        accept,
        spawner,
        counters | {"disk": lambda: confinement.scratch_is_full(settings.get("scratch", "/dev/shm"))},
        watchdog,
        listener,
    )


def _handle(path: str) -> int:
    """The keeper has seen to it that no link leads there. `openat2` may be closed to the runtime, and so to us."""
    return os.open(path, os.O_PATH | os.O_NOFOLLOW)


def _attempt(action: Callable[..., object], *arguments: object) -> bool:
    try:
        action(*arguments)
    except OSError:
        return False
    return True
