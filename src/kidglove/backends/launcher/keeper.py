"""The process that sets one sandbox up, serves its owner from outside, and clears it away."""

from __future__ import annotations

import os
import select
import time

from kidglove.backends.launcher import inside, wire
from kidglove.backends.launcher.covers import Covers
from kidglove.backends.launcher.identity import Shift, beneath_subordinate_ids
from kidglove.backends.launcher.plan import (
    COVER,
    HITS,
    HOST_NAME,
    LENT_NAMESPACES,
    NAMESPACE_STEP,
    SCRATCH_ONLY,
    Plan,
    decode,
    encode,
    failure_of,
    step,
)
from kidglove.backends.launcher.rootfs import Root
from kidglove.backends.launcher.sockets import Sockets
from kidglove.guest import processes
from kidglove.guest.lean import signal, socket
from kidglove.linux import cgroups, mounts, namespaces, privileges
from kidglove.linux.settings import write_setting
from kidglove.linux.syscall import pidfd_open

# The guest makes the cgroup namespace, once it is in its groups.
_NAMESPACES = namespaces.MOUNT | namespaces.PID | namespaces.NETWORK | namespaces.IPC | namespaces.UTS


def main(owner: int, owner_pid: int, control_end: int, door: int, socket_channel: int | None = None) -> None:
    control = socket.socket(fileno=control_end)
    plan: Plan = decode(wire.receive(control))
    lent = wire.receive_descriptors(control, len(LENT_NAMESPACES) + 1) if plan.joins or plan.subordinate else []
    pipes = wire.receive_descriptors(control, 2) if plan.runtime and plan.runtime.pipes else []
    groups = cgroups.Groups(owner_pid, borrowed=plan.joins)
    guest = 0
    try:
        with step("creating cgroups"):
            for parent, amount in plan.budget.cgroups:
                groups.limit(parent, amount)
        root = services = sockets = None
        if plan.mounts:
            root = _join_namespaces(plan, lent) if plan.joins else _enter_namespaces(plan, lent)
            root.build()
            services = _Services(root, groups)
            services.covers.apply(plan.covers)
            if plan.runtime:
                with step("sharing the view"):
                    mounts.share(root.descriptor)
            elif socket_channel is not None:
                sockets = Sockets(socket_channel, plan.wiring)
        else:
            privileges.adopt_orphans()
        with step("starting the guest"):
            guest = os.fork()
        if guest == 0 and root and plan.runtime:
            from kidglove.backends.launcher import bridge

            bridge.main(plan, door, groups, root, socket_channel, pipes)
        if guest == 0:
            inside.main(plan, door, groups, root)
        if plan.runtime and socket_channel is not None:
            os.close(socket_channel)
        for descriptor in (door, *pipes):
            os.close(descriptor)
        door = -1
        _serve(control, services, sockets, pidfd_open(guest), owner)
    except Exception as error:
        if door >= 0:
            os.write(door, encode(failure_of(error)))
    finally:
        _clear_away(guest, groups, has_pid_namespace=bool(plan.mounts))
        # The owner waits for this, and not for the slower release of the namespaces.
        control.close()


def _enter_namespaces(plan: Plan, lent: list[int]) -> Root:
    with step(NAMESPACE_STEP):
        if plan.subordinate:
            namespaces.enter(lent[0])
        shift, guests_users = _identity(plan)
        if guests_users is None:
            namespaces.unshare_as_self(_NAMESPACES, as_root=plan.as_root)
        else:
            namespaces.unshare(_NAMESPACES)
        mounts.stop_propagation()
        namespaces.bring_up_loopback()
        socket.sethostname(HOST_NAME)
        try:
            write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
        except OSError:
            pass  # Only a convenience, and some containers mount /proc/sys read-only.
        return Root(plan, shift, guests_users)


def _join_namespaces(plan: Plan, lent: list[int]) -> Root:
    """Only the mounts are its own."""
    with step(NAMESPACE_STEP):
        user, *others, scratch = lent
        if not plan.shift:
            namespaces.enter(user)
        shift, guests_users = _identity(plan)
        for namespace in others:
            namespaces.enter(namespace)
        namespaces.unshare(namespaces.MOUNT)
        mounts.stop_propagation()
        return Root(plan, shift, guests_users, scratch)


def _identity(plan: Plan) -> tuple[Shift | None, int | None]:
    """Call before there is a PID namespace, whose first process has to be the guest."""
    if plan.shift:
        shift = Shift(plan)
        return shift, shift.user_namespace
    return None, beneath_subordinate_ids() if plan.subordinate else None


class _Services:
    """What the owner can ask for while the sandbox runs."""

    def __init__(self, root: Root, groups: cgroups.Groups) -> None:
        self.covers = Covers(root)
        self._root = root
        self._groups = groups
        self._namespaces = os.open("/proc/self/ns", os.O_PATH)  # Soon /proc will be the sandbox's.

    def answer(self, control: socket.socket) -> bool:
        op, argument = decode(wire.receive(control))
        lent = []
        if op == HITS:
            wire.send(control, encode(tuple((name, count()) for name, count in self._groups.counters.items())))
            return True
        try:
            if op == COVER:
                self.covers.apply(argument)
            elif op == SCRATCH_ONLY:
                with step("opening the scratch folders"):
                    lent = [mounts.open_beneath(self._root.scratch, name) for name in argument]
            else:
                with step("lending the namespaces"):
                    lent = [os.open(name, os.O_RDONLY, dir_fd=self._namespaces) for name in LENT_NAMESPACES]
                    lent.append(mounts.clone(self._root.scratch))
        except Exception as error:
            wire.send(control, encode(failure_of(error)))
            return False  # A sandbox whose cover cannot be restored must not run on.
        wire.send(control, encode(self._groups.name))
        if lent:
            wire.send_descriptors(control, *lent)
        for descriptor in lent:
            os.close(descriptor)
        return True


def _serve(control: socket.socket, services: _Services | None, sockets: Sockets | None, guest: int, owner: int) -> None:
    """Until the guest ends, the owner ends, or the owner hangs up."""
    while True:
        poller = select.poll()
        for descriptor in (control.fileno(), guest, owner, *(sockets.descriptors() if sockets else ())):
            poller.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll()}
        if guest in ready or owner in ready:
            return
        if sockets and control.fileno() not in ready:
            sockets.attend(ready)
        elif services is None or not services.answer(control):
            return


def _clear_away(guest: int, groups: cgroups.Groups, *, has_pid_namespace: bool) -> None:
    if guest:
        # The end of a namespace's first process is the end of all the others.
        os.kill(guest, signal.SIGKILL)
        os.waitpid(guest, 0)
        if not has_pid_namespace:
            processes.kill_all(processes.descendants)
            _reap_adopted()
    for _ in range(200):
        if groups.remove():
            break
        time.sleep(0.005)


def _reap_adopted() -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass
