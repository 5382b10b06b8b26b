"""Letting commands rename a folder that comes from an overlay's lower layer, which the kernel refuses with EXDEV.

Every rename waits for the guest. If it is of a folder on an overlay, a child first rebuilds that folder in the
upper layer. Then the call goes on, whatever happened, and the kernel alone decides it. This is no boundary: a
command that slips past gets EXDEV.
"""

from __future__ import annotations

import os
import select
import stat

from kidglove.core.linux import notifications, numbers, seccomp
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.posix import signal
from kidglove.guest import processes, rebuilding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.linux.notifications import Call
    from kidglove.guest.spawn import Spawner

_RULE = seccomp.Rule(
    ("rename", "renameat", "renameat2"),
    tests=(seccomp.Test(5, (rebuilding.UNHEARD,), negate=True),),
    notify=True,
)
_NUMBERS = numbers.table(numbers.MACHINE)
_CURRENT_FOLDER = -100 & 0xFFFFFFFF
_OWN_PROC = b"/proc/self/"
_LONGEST_RUN = 32  # calls answered before the main loop has its turn
_TIME_TO_TIDY = 1.0


def listen(overlays: list[str], spawner: Spawner) -> Renames | None:
    """Call once confined. None if the kernel is too old, or something around the sandbox listens already."""
    try:
        devices = {os.stat(folder).st_dev for folder in overlays if os.path.isdir(folder)}
        return Renames(notifications.Listener(seccomp.compile_rules((_RULE,))), devices, spawner)
    except OSError:
        return None


class Renames:
    def __init__(self, listener: notifications.Listener, devices: set[int], spawner: Spawner) -> None:
        self.descriptor = listener.descriptor
        self.worker = 0  # The child that serves the first of `_queue`, if there is one.
        self._listener = listener
        self._devices = devices
        self._spawner = spawner
        self._queue: list[Call] = []
        self._poller = select.poll()
        self._poller.register(self.descriptor, select.POLLIN)

    def hear(self) -> None:
        """Until it is heard, a call can be interrupted by a signal. So this comes before the guest's other work."""
        for _ in range(_LONGEST_RUN):
            if not self._poller.poll(0):
                break
            if call := self._listener.receive():
                if self._moves_a_folder(call):
                    self._queue.append(call)
                else:
                    self._listener.resume(call)
        self._start_worker()

    def child_ended(self, pid: int) -> None:
        if pid == self.worker:
            self.worker = 0
            self._listener.resume(self._queue.pop(0))
            self._start_worker()

    def attend_to_worker(self) -> None:
        """Call when a child has stopped or ended, before reporting that."""
        if not self.worker:
            return
        processes.send_signal(self.worker, signal.SIGCONT)  # A command may have stopped every process it could.
        if not notifications.is_waiting(self.descriptor, self._queue[0]):
            # It gives up as soon as the tree is whole. The owner may end the sandbox on hearing of the caller's end.
            try:
                handle = pidfd_open(self.worker)
            except OSError:
                return
            poller = select.poll()
            poller.register(handle, select.POLLIN)
            poller.poll(1000 * _TIME_TO_TIDY)
            os.close(handle)

    def _start_worker(self) -> None:
        while self._queue and not self.worker:
            processes.mark_next_child(0)  # It is no command's, and so outlives the caller's timeout.
            try:
                self.worker = self._spawner.fork(self._work, [self.descriptor, 1, 2])
            except OSError:
                self._listener.resume(self._queue.pop(0))

    def _work(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        call = self._queue[0]

        def is_wanted() -> bool:
            return notifications.is_waiting(0, call)  # This child has the listener as descriptor 0.

        try:
            source, target = self._path(call, 0), self._path(call, 1)
            # Only while the call still waits is its thread's id sure not to have passed to another.
            if _credentials(call.thread) == _credentials("self") and is_wanted():
                rebuilding.prepare(source, target, _flags(call), call.heard, is_wanted)
        except OSError:
            pass  # The caller learns of it from its own call.

    def _moves_a_folder(self, call: Call) -> bool:
        try:
            for side in (0, 1) if _flags(call) & rebuilding.EXCHANGE else (0,):
                status = os.lstat(self._path(call, side))
                if stat.S_ISDIR(status.st_mode) and status.st_dev in self._devices:
                    return True
        except OSError:
            pass  # It is missing, or the caller is another user's and cannot be read.
        return False

    def _path(self, call: Call, side: int) -> bytes:
        """The source (0) or the target (1), as a path that leads there from this process."""
        if call.number == _NUMBERS.get("rename"):
            folder, address = _CURRENT_FOLDER, call.arguments[side]
        else:
            folder, address = call.arguments[2 * side] & 0xFFFFFFFF, call.arguments[2 * side + 1]
        path = self._listener.read_path(call, address).rstrip(b"/")
        if path.startswith(_OWN_PROC):
            return b"/proc/%d/%s" % (call.thread, path[len(_OWN_PROC) :])
        if not path or path.startswith(b"/"):
            return path
        if folder == _CURRENT_FOLDER:
            return b"/proc/%d/cwd/%s" % (call.thread, path)
        return b"/proc/%d/fd/%d/%s" % (call.thread, folder, path)


def _flags(call: Call) -> int:
    return call.arguments[4] & 0xFFFFFFFF if call.number == _NUMBERS["renameat2"] else 0


def _credentials(process: int | str) -> list[bytes]:
    with open(f"/proc/{process}/status", "rb") as status:
        return [line for line in status if line.startswith((b"Uid:", b"Gid:", b"Groups:", b"CapEff:"))]
