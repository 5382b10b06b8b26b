"""A keeper and its guest, forked before the owner asks, so that the slowest steps of a start are already done.

They hold nothing that could go stale or that another sandbox has used: no plan, no mount and no cgroup.
"""

from __future__ import annotations

import os

from kidglove.backends.launcher import identity, keeper
from kidglove.backends.launcher.newborn import Newborn
from kidglove.core import wire
from kidglove.core.linux.cgroups import Groups
from kidglove.core.plan import rehearse_decoding
from kidglove.core.posix import socket


def main(owner: int, owner_pid: int, zygote: socket.socket) -> None:
    """Its namespaces are those of `Plan.suits_spare`. If it fails it says nothing, and a fresh keeper says why."""
    guests_users = identity.translating(0, 0) if os.geteuid() == 0 else None
    keeper.isolate(guests_users, as_root=False)
    newborn = Newborn(Groups(owner_pid), guests_users)
    rehearse_decoding()
    try:
        sockets = wire.receive_descriptors(zygote, keeper.MOST_SOCKETS)
    except EOFError:
        return newborn.abandon()
    zygote.close()
    return keeper.main(owner, owner_pid, *sockets, newborn=newborn)


def hand_over(channel: socket.socket, sockets: list[int]) -> bool:
    """False if the spare has died."""
    try:
        wire.send_descriptors(channel, *sockets)
    except OSError:
        return False
    finally:
        channel.close()
    return True
