"""A process with one thread, no secrets and everything imported, from which keepers are forked."""

from __future__ import annotations

import gc
import os
import select
import sys

from kidglove.backends.launcher import keeper, spare
from kidglove.core import wire
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.posix import close_from, signal, socket
from kidglove.core.wire import CLOSE, LAUNCH_IN_SPARE, LAUNCH_WITH_BRIDGE, MAKE_SPARE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_IDLE = 0.02
_MOST_UNWANTED = 4


def main() -> None:
    close_from(3)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    owner_pid = os.getppid()
    # The socket alone would not do as a lifeline: children forked by the owner may hold its other end.
    owner = pidfd_open(owner_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A child copies each page that it writes to: a collection would write to all, and a cache's evictions to many.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # renamed in Python 3.13
    gc.freeze()
    gc.enable()

    _Zygote(requests, owner, owner_pid).serve()
    os._exit(0)


def _load_bridge() -> None:
    """Only once it is needed, since it makes every later fork larger."""
    try:
        __import__("kidglove.backends.launcher.bridge")
    except Exception:
        return  # The keeper tries too, and can say what is wrong.
    gc.freeze()


class _Zygote:
    def __init__(self, requests: socket.socket, owner: int, owner_pid: int) -> None:
        self._requests = requests
        self._owner = owner
        self._owner_pid = owner_pid
        self._unwanted: list[int] = []
        self._spare: socket.socket | None = None
        self._lacks_spare = self._has_served = False

    def serve(self) -> None:
        while True:
            has_chores = self._unwanted or self._lacks_spare
            ready = select.select([self._requests.fileno(), self._owner], [], [], _IDLE if has_chores else None)[0]
            if self._owner in ready:
                return
            # Chores wait for a lull, so as not to delay a sandbox. Until then the owner's copy might also be the last.
            if not ready and self._lacks_spare:
                self._fork_spare()
            elif not ready or len(self._unwanted) > _MOST_UNWANTED:
                os.close(self._unwanted.pop(0))
            else:
                try:
                    self._answer(*wire.receive_word(self._requests, keeper.MOST_SOCKETS))
                except EOFError:
                    return

    def _answer(self, word: bytes, descriptors: list[int]) -> None:
        if word == MAKE_SPARE:
            self._lacks_spare = self._spare is None
            if self._lacks_spare and not self._has_served:  # There is no sandbox yet to delay.
                self._fork_spare()
        elif word == CLOSE:
            self._unwanted += descriptors
        else:
            self._has_served = True
            if word == LAUNCH_WITH_BRIDGE:
                _load_bridge()
            if not (word == LAUNCH_IN_SPARE and self._use_spare(descriptors)):
                self._fork(lambda: keeper.main(self._owner, self._owner_pid, *descriptors))
            for descriptor in descriptors:
                os.close(descriptor)

    def _use_spare(self, sockets: list[int]) -> bool:
        if self._spare is None:
            return False
        channel, self._spare = self._spare, None
        return spare.hand_over(channel, sockets)

    def _fork_spare(self) -> None:
        self._lacks_spare = False
        try:
            self._spare, theirs = wire.pair(socket.SOCK_SEQPACKET)
        except OSError:
            return
        self._fork(lambda: spare.main(self._owner, self._owner_pid, theirs))
        theirs.close()

    def _fork(self, become_keeper: Callable[[], None]) -> None:
        try:
            if os.fork():
                return
        except OSError:
            return  # Closing the sockets tells the owner.
        try:
            for descriptor in (self._requests.fileno(), *self._unwanted):
                os.close(descriptor)
            if self._spare:
                self._spare.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            become_keeper()
        finally:
            os._exit(0)
