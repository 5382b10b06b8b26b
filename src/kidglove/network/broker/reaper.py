"""The process that ends the service and every server, with all that they started, once the client has gone.

It starts with the client's lifeline as descriptor 0 and the listening socket as descriptor 1.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import time
from contextlib import suppress

from kidglove.core import wire
from kidglove.core.linux import privileges
from kidglove.core.linux.syscall import pidfd_open
from kidglove.network.broker.server_launch import BrokerSettings

# A server is first left to notice that its input has ended, so that `docker run` and the like can tidy up.
_STEPS = ((None, 1.0), (signal.SIGTERM, 1.0), (signal.SIGKILL, 10.0))


def main() -> None:
    privileges.refuse_tracing()
    privileges.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The client may have been ignoring it.
    lifeline, listener = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for stream in 0, 1:
        os.dup2(2, stream)
    settings: BrokerSettings = pickle.loads(wire.receive(lifeline))  # Both ends are ours.
    client = [lifeline.fileno(), pidfd_open(settings.client_pid)]  # A fork of the client would keep the lifeline open.
    service = os.fork()
    if service == 0:
        _be_the_service(settings, listener)
    try:
        select.select([*client, pidfd_open(service)], [], [])
    finally:
        os.kill(service, signal.SIGKILL)
        _end_descendants()
    # If it was the service that ended, clients should fail at once rather than wait.
    while select.select([*client, listener.fileno()], [], [])[0] == [listener.fileno()]:
        with suppress(OSError):
            listener.accept()[0].close()


def _be_the_service(settings: BrokerSettings, listener: socket.socket) -> None:
    try:
        privileges.die_with_parent()
        from kidglove.network.broker.endpoint import serve

        serve(settings, listener)
    finally:
        os._exit(1)


def _end_descendants() -> None:
    """Orphans become our children, so in the end each descendant is met. Only we can reap one, so no id is stale."""
    for number, timeout in _STEPS:
        deadline, told = time.monotonic() + timeout, set[int]()
        while time.monotonic() < deadline:
            try:
                while reaped := os.waitpid(-1, os.WNOHANG)[0]:
                    told.discard(reaped)
            except ChildProcessError:
                return
            if number:
                for child in _children() - told:
                    told.add(child)
                    with suppress(PermissionError):  # as after sudo
                        os.kill(child, number)
            time.sleep(0.005)


def _children() -> set[int]:
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found
