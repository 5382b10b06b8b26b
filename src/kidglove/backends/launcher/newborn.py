"""A guest that is forked before its root exists, by a spare keeper. It gets ready while the keeper builds that.

It begins with the keeper's privileges and runs nothing. The keeper tells it three things, in this order: the plan, with
the owner's door; the finished root; and that the network is wired. If the keeper stops short, it ends.
"""

from __future__ import annotations

import os

from kidglove.backends.launcher import inside, rootfs
from kidglove.core import wire
from kidglove.core.linux import namespaces
from kidglove.core.plan import NAMESPACE_STEP, StepError, decode, encode, rehearse_decoding, step
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.linux.cgroups import Groups


class Newborn:
    """The keeper's side."""

    def __init__(self, groups: Groups, guests_users: int | None) -> None:
        self.groups = groups
        with step("starting the guest"):
            self._channel, its_end = wire.pair()
            self.pid = os.fork()
        if self.pid == 0:
            try:
                self._channel.close()
                _grow_up(its_end, groups, guests_users)
            finally:
                os._exit(0)
        its_end.close()

    def tell_plan(self, encoded_plan: bytes, door: int) -> None:
        wire.send(self._channel, encoded_plan)
        wire.send_descriptors(self._channel, door)

    def show_root(self, root: rootfs.Root) -> None:
        """Every cover must be in place. From here on the keeper's own root may change at any moment."""
        with step("handing over the root"):
            our_place = [os.open("/proc/self/ns/mnt", os.O_RDONLY), os.open("/", os.O_PATH)]
        wire.send_descriptors(self._channel, *our_place, *root.tops)
        for descriptor in our_place:
            os.close(descriptor)

    def release(self) -> None:
        wire.send(self._channel, b"")
        self._channel.close()

    def abandon(self) -> None:
        self._channel.close()
        os.waitpid(self.pid, 0)


def _grow_up(keeper: socket.socket, groups: Groups, guests_users: int | None) -> None:
    rehearse_decoding()
    plan, (door,) = decode(wire.receive(keeper)), wire.receive_descriptors(keeper, 1)
    try:
        with step("creating cgroups"):
            groups.limit(plan.budget.cgroups)
    except StepError as error:
        os.write(door, encode(error.failure))
    else:
        inside.main(plan, door, groups, _ComingRoot(keeper, guests_users))


class _ComingRoot:
    def __init__(self, keeper: socket.socket, user_namespace: int | None) -> None:
        self.user_namespace = user_namespace
        self._keeper = keeper

    def enter(self) -> None:
        with step(NAMESPACE_STEP):
            mount_namespace, hosts_root, *tops = wire.receive_descriptors(self._keeper, 4)
            namespaces.enter(mount_namespace)
            # That lands on the new root, which is mounted over the host's. Only from beneath can the host's be dropped.
            os.fchdir(hosts_root)
            os.chroot(".")
        rootfs.switch_to(*tops)
        wire.receive(self._keeper)
        self._keeper.close()
