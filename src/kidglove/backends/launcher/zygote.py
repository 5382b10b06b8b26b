"""A process with one thread, no secrets and everything imported, from which keepers are forked."""

from __future__ import annotations

import gc
import os
import select

from kidglove.backends.launcher import keeper, wire
from kidglove.guest.lean import signal, socket

_IDLE = 0.02
_MOST_UNWANTED = 4


def main() -> None:
    os.closerange(3, 2**31 - 1)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    owner_pid = os.getppid()
    # The socket alone would not do as a lifeline: children forked by the owner may hold its other end.
    owner = os.pidfd_open(owner_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # a collection in a child would copy every page that it shares with us

    unwanted: list[int] = []
    while owner not in (ready := select.select([requests.fileno(), owner], [], [], _IDLE if unwanted else None)[0]):
        # Not at once, or the owner's copy might still be the last, nor while it waits for a sandbox.
        if not ready or len(unwanted) > _MOST_UNWANTED:
            os.close(unwanted.pop(0))
            continue
        try:
            descriptors = wire.receive_descriptors(requests, 3)
        except EOFError:
            break
        if len(descriptors) >= 2:
            _fork_keeper(descriptors, [requests.fileno(), *unwanted], owner, owner_pid)
        else:
            unwanted += descriptors
    os._exit(0)


def _fork_keeper(sockets: list[int], not_its: list[int], owner: int, owner_pid: int) -> None:
    try:
        if os.fork() == 0:
            try:
                for descriptor in not_its:
                    os.close(descriptor)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                keeper.main(owner, owner_pid, *sockets)
            finally:
                os._exit(0)
    except OSError:
        pass  # Closing the sockets tells the owner.
    for descriptor in sockets:
        os.close(descriptor)
