"""The process that sets one sandbox up, serves its owner from outside, and clears it away."""

from __future__ import annotations

import os
import select
import time

from kidglove.backends.launcher import inside, wire
from kidglove.backends.launcher.covers import Covers
from kidglove.backends.launcher.identity import Shift
from kidglove.backends.launcher.plan import HOST_NAME, NAMESPACE_STEP, Plan, decode, encode, failure_of, step
from kidglove.backends.launcher.rootfs import Root
from kidglove.backends.launcher.sockets import Sockets
from kidglove.guest import processes
from kidglove.guest.lean import signal, socket
from kidglove.linux import cgroups, mounts, namespaces, privileges
from kidglove.linux.settings import write_setting

# The guest makes the cgroup namespace, once it is in its groups.
_NAMESPACES = namespaces.MOUNT | namespaces.PID | namespaces.NETWORK | namespaces.IPC | namespaces.UTS


def main(owner: int, owner_pid: int, control_end: int, door: int, socket_channel: int | None = None) -> None:
    control = socket.socket(fileno=control_end)
    plan: Plan = decode(wire.receive(control))
    groups = cgroups.Groups(owner_pid)
    guest = 0
    try:
        with step("creating cgroups"):
            for parent, amount in plan.budget.cgroups:
                groups.limit(parent, amount)
        root = covers = sockets = None
        if plan.mounts:
            root = _enter_namespaces(plan)
            root.build(plan.mounts)
            covers = Covers(root)
            covers.apply(plan.covers)
            if socket_channel is not None:
                sockets = Sockets(socket_channel, plan.wiring)
        else:
            privileges.adopt_orphans()
        with step("starting the guest"):
            guest = os.fork()
        if guest == 0:
            inside.main(plan, door, groups, root)
        os.close(door)
        door = -1
        _serve(control, covers, sockets, os.pidfd_open(guest), owner)
    except Exception as error:
        if door >= 0:
            os.write(door, encode(failure_of(error)))
    finally:
        _clear_away(guest, groups, has_pid_namespace=bool(plan.mounts))
        # The owner waits for this, and not for the slower release of the namespaces.
        control.close()


def _enter_namespaces(plan: Plan) -> Root:
    with step(NAMESPACE_STEP):
        shift = Shift(plan.mounts) if plan.shift else None
        if shift:
            namespaces.unshare(_NAMESPACES)
        else:
            namespaces.unshare_as_self(_NAMESPACES)
        mounts.stop_propagation()
        namespaces.bring_up_loopback()
        socket.sethostname(HOST_NAME)
        try:
            write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
        except OSError:
            pass  # Only a convenience, and some containers mount /proc/sys read-only.
        return Root(plan.scratch_size, shift)


def _serve(control: socket.socket, covers: Covers | None, sockets: Sockets | None, guest: int, owner: int) -> None:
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
        elif not _cover(control, covers):
            return  # A sandbox whose cover cannot be restored must not run on.


def _cover(control: socket.socket, covers: Covers | None) -> bool:
    request = decode(wire.receive(control))
    failure = None
    try:
        if covers is None:
            raise NotImplementedError("this back end has no mounts")
        covers.apply(request)
    except Exception as error:
        failure = failure_of(error)
    wire.send(control, encode(failure))
    return failure is None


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
