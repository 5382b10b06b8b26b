"""A process with one thread, no secrets and everything imported, from which keepers are forked."""

from __future__ import annotations

import gc
import os
import select

from kidglove.backends.launcher import keeper, wire
from kidglove.guest.lean import signal, socket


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

    while owner not in select.select([requests.fileno(), owner], [], [])[0]:
        try:
            sockets = wire.receive_descriptors(requests, 2)
        except EOFError:
            break
        try:
            if os.fork() == 0:
                try:
                    requests.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    keeper.main(sockets[0], sockets[1], owner, owner_pid)
                finally:
                    os._exit(0)
        except OSError:
            pass  # Closing the sockets tells the owner.
        for descriptor in sockets:
            os.close(descriptor)
    os._exit(0)
