"""The process that sets one sandbox up, serves its owner from outside, and clears it away."""

from __future__ import annotations

import os
import select
import time

from kidglove.backends.launcher import identity, inside
from kidglove.backends.launcher.identity import Shift
from kidglove.backends.launcher.protective_mounts import Covers
from kidglove.backends.launcher.rootfs import Root
from kidglove.backends.launcher.sockets import Sockets
from kidglove.core import wire
from kidglove.core.linux import cgroups, mounts, namespaces, privileges
from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.plan import (
    COVER,
    HITS,
    HOST_NAME,
    IDMAP_STEP,
    LENT_NAMESPACES,
    NAMESPACE_STEP,
    SCRATCH_ONLY,
    Plan,
    decode,
    encode,
    failure_of,
    step,
)
from kidglove.core.posix import signal, socket
from kidglove.guest import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.launcher.newborn import Newborn

# The mount namespace waits for the plan, so as to be no older. The guest makes the cgroup namespace, from its groups.
_NAMESPACES = namespaces.PID | namespaces.NETWORK | namespaces.IPC | namespaces.UTS
MOST_SOCKETS = 3  # in a request: the control socket, the door, and the proxy's channel


def main(
    owner: int,
    owner_pid: int,
    control_end: int,
    door: int,
    socket_channel: int | None = None,
    *,
    newborn: Newborn | None = None,
) -> None:
    """A spare keeper brings its `newborn` guest. Any other forks one when the root is ready, which takes less work."""
    control = socket.socket(fileno=control_end)
    encoded_plan = wire.receive(control)
    plan: Plan = decode(encoded_plan)
    lent = wire.receive_descriptors(control, len(LENT_NAMESPACES) + 1) if plan.joins or plan.subordinate else []
    pipes = wire.receive_descriptors(control, 2) if plan.runtime and plan.runtime.pipes else []
    groups = newborn.groups if newborn else cgroups.Groups(owner_pid, borrowed=plan.joins)
    guest = newborn.pid if newborn else 0
    services = sockets = None
    try:
        with step("creating cgroups"):
            for parent, _ in plan.budget.cgroups:
                groups.expect_in(parent)
            if not newborn:  # which makes them itself. Later, they would belong to the sandbox's own user.
                groups.limit(plan.budget.cgroups)
        if newborn:
            newborn.tell_plan(encoded_plan, door)
            services = _Services(_root_for_newborn(plan), plan, groups)
            newborn.show_root(services.root)
        elif plan.mounts:
            services = _Services((_join_namespaces if plan.joins else _enter_namespaces)(plan, lent), plan, groups)
        else:
            privileges.adopt_orphans()
        if services and socket_channel is not None and not plan.runtime:
            sockets = Sockets(socket_channel, plan.wiring)
        if newborn:
            newborn.release()
        elif services and plan.runtime:
            guest = _fork_bridge(plan, door, groups, services.root, socket_channel, pipes)
        else:
            guest = _fork() or inside.main(plan, door, groups, services.root if services else None)
        os.close(door)
        door = -1
        _serve(control, services, sockets, pidfd_open(guest), owner)
    except ConnectionError:
        pass  # The guest has said why it ended, or was killed while it waited. Silence makes the owner try again.
    except Exception as error:
        if door >= 0:
            os.write(door, encode(failure_of(error)))
    finally:
        _clear_away(guest, groups, has_pid_namespace=bool(plan.mounts))
        # The owner waits for this, and not for the slower release of the namespaces.
        control.close()


def isolate(guests_users: int | None, *, as_root: bool) -> None:
    """The caller's next child is the first process of a sandbox. Without `guests_users`, they share new users."""
    with step(NAMESPACE_STEP):
        if guests_users is None:
            namespaces.unshare_as_self(_NAMESPACES, as_root=as_root)
        else:
            namespaces.unshare(_NAMESPACES)
        namespaces.bring_up_loopback()
        socket.sethostname(HOST_NAME)
        try:
            write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
        except OSError:
            pass  # Only a convenience, and some containers mount /proc/sys read-only.


def _enter_namespaces(plan: Plan, lent: list[int]) -> Root:
    with step(NAMESPACE_STEP):
        if plan.subordinate:
            namespaces.enter(lent[0])
        shift, guests_users = identity.of(plan)
    isolate(guests_users, as_root=plan.as_root)
    return _new_root(plan, shift, guests_users)


def _join_namespaces(plan: Plan, lent: list[int]) -> Root:
    """Only the mounts are its own."""
    with step(NAMESPACE_STEP):
        user, *others, scratch = lent
        if not plan.shift:
            namespaces.enter(user)
        shift, guests_users = identity.of(plan)
        for namespace in others:
            namespaces.enter(namespace)
    return _new_root(plan, shift, guests_users, scratch)


def _root_for_newborn(plan: Plan) -> Root:
    if not plan.shift:
        return _new_root(plan, None, None)
    with step(IDMAP_STEP), namespaces.children_stay_outside():
        shift, guests_users = identity.of(plan)
    return _new_root(plan, shift, guests_users)


def _new_root(plan: Plan, shift: Shift | None, guests_users: int | None, lent_scratch: int | None = None) -> Root:
    with step(NAMESPACE_STEP):
        namespaces.unshare(namespaces.MOUNT)
        mounts.stop_propagation()
        return Root(plan, shift, guests_users, lent_scratch)


def _fork_bridge(
    plan: Plan, door: int, groups: cgroups.Groups, view: Root, socket_channel: int | None, pipes: list[int]
) -> int:
    with step("sharing the view"):
        mounts.share(view.descriptor)
    if not (pid := _fork()):
        from kidglove.backends.launcher import bridge

        bridge.main(plan, door, groups, view, socket_channel, pipes)
    for descriptor in pipes if socket_channel is None else (socket_channel, *pipes):
        os.close(descriptor)
    return pid


def _fork() -> int:
    with step("starting the guest"):
        return os.fork()


class _Services:
    """It builds and covers the root, and then does what the owner asks while the sandbox runs."""

    def __init__(self, root: Root, plan: Plan, groups: cgroups.Groups) -> None:
        root.build()
        self.root = root
        self._covers = Covers(root)
        self._covers.apply(plan.protective_mounts)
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
                self._covers.apply(argument)
            elif op == SCRATCH_ONLY:
                with step("opening the scratch folders"):
                    lent = [mounts.open_beneath(self.root.scratch, name) for name in argument]
            else:
                with step("lending the namespaces"):
                    lent = [os.open(name, os.O_RDONLY, dir_fd=self._namespaces) for name in LENT_NAMESPACES]
                    lent.append(mounts.clone(self.root.scratch))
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
