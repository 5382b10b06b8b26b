"""A keeper that is forked before its owner asks, so that the slowest steps of a start are already done.

It holds nothing that could go stale or that another sandbox has used: no plan, no mount and no cgroup.
"""

from __future__ import annotations

import os

from kidglove.backends.launcher import identity, wire
from kidglove.backends.launcher.plan import FILE, Budget, Mount, Plan, decode, encode
from kidglove.guest.lean import socket
from kidglove.linux import namespaces

SOCKETS = 3  # in the request for a sandbox with a network of its own


def await_request(channel: socket.socket) -> list[int]:
    """Raises EOFError once the zygote has gone."""
    try:
        # Root's keeper stays in its user namespace.
        namespaces.make_ahead(with_user=os.geteuid() != 0)
        if os.geteuid() == 0:
            identity.translating(0, 0)
    except OSError:
        pass  # The start tries for itself, and reports why it cannot.
    # A rehearsal copies the pages that reading the real plan will write to.
    decode(encode(Plan(Budget(), tuple(Mount(FILE, f"/{number}") for number in range(40)))))
    try:
        return wire.receive_descriptors(channel, SOCKETS)
    finally:
        channel.close()


def hand_over(channel: socket.socket, sockets: list[int]) -> bool:
    """False if the spare has died."""
    try:
        wire.send_descriptors(channel, *sockets)
    except OSError:
        return False
    finally:
        channel.close()
    return True
