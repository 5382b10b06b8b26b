"""The keeper's child: it gives up every privilege, in this order, and becomes the guest."""

from __future__ import annotations

import os
import resource
import stat
import sys

from kidglove.backends.launcher.rootfs import attach
from kidglove.core import wire
from kidglove.core.linux import mounts, namespaces, privileges
from kidglove.core.plan import encode, failure_of, step
from kidglove.core.posix import signal, socket
from kidglove.guest import confinement, processes, renames
from kidglove.guest.server import Server
from kidglove.guest.spawn import Spawner
from kidglove.guest.watchdog import Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, Protocol

    from kidglove.core.linux.cgroups import Groups
    from kidglove.core.plan import Budget, Plan

    class Root(Protocol):
        user_namespace: int | None  # to enter, if the keeper's will not do

        def enter(self) -> None: ...


def main(plan: Plan, door: int, groups: Groups, root: Root | None) -> NoReturn:
    try:
        try:
            server = _prepare(plan, door, groups, root)
        except EOFError:
            pass  # The keeper has gone before the root was ready.
        except Exception as error:
            os.write(door, encode(failure_of(error)))
        else:
            # Had the keeper died before `die_with_parent`, the owner's closing of the door would still end us.
            os.write(door, encode(None))
            server.serve()
            if os.getpid() != 1:
                processes.kill_all(processes.descendants)
    finally:
        os._exit(0)


def _prepare(plan: Plan, door: int, groups: Groups, root: Root | None) -> Server:
    with step("joining cgroups"):
        groups.join()
    if root:
        with step("creating the cgroup namespace"):
            namespaces.unshare(namespaces.CGROUP)
        sys.meta_path.clear()  # From here on, an import would run whatever an image has at that path.
        root.enter()
    with step("giving up privileges"):
        oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        if root:
            _become_ordinary(root, is_hosts_root=os.geteuid() == 0 and not plan.capabilities)
            privileges.die_with_parent()
        privileges.refuse_tracing()
        _apply_rlimits(plan.budget, keeper_counts=not (plan.shift or plan.subordinate))
        kept = [door, oom_score, *(counter.descriptor for counter in groups.counters.values())]
        confinement.close_all_but(kept)
        confine = _confinement(plan) if plan.seccomp else None
        if root and confine:
            # As PID 1 the guest is safe from signals, so it confines itself once and commands inherit that.
            confine()
            confine = None
        if plan.joins:
            _outlast_careless_kills()

    counters: dict[str, Callable[[], int]] = dict(groups.counters)
    watchdog = None
    if plan.budget.watched_memory or plan.budget.watched_pids:
        watchdog = Watchdog(plan.budget.watched_memory, plan.budget.watched_pids)
        counters = {"memory": watchdog.memory_hits, "pids": watchdog.pids_hits} | counters
    if root:
        counters["disk"] = confinement.scratch_is_full
    spawner = Spawner(confine, oom_score)
    layered = [overlay.target for overlay in plan.overlays]
    listener = renames.listen(layered, spawner) if layered and plan.seccomp else None
    return Server(door, _acceptor(door), spawner, counters, watchdog, listener)


def _outlast_careless_kills() -> None:
    """A guest that joined another's PID namespace is not its first process, so `pkill python` would reach it."""
    privileges.set_name(b"kidglove")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def _become_ordinary(root: Root, *, is_hosts_root: bool) -> None:
    if root.user_namespace is not None:
        os.setgroups([])
        namespaces.enter(root.user_namespace)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
    elif is_hosts_root:
        cover_kernel_files()


def cover_kernel_files() -> None:
    """User 0 owns what /proc shows of the kernel, and needs no capability to write there."""
    for name in os.listdir("/proc"):
        mode = 0 if name.isdigit() else os.lstat(f"/proc/{name}").st_mode
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            is_private = stat.S_ISREG(mode) and not mode & stat.S_IROTH
            tree = mounts.clone(mounts.open_exact("/dev/null" if is_private else f"/proc/{name}"))
            mounts.restrict(tree, mounts.READ_ONLY | mounts.NO_DEVICES)
            attach(tree, mounts.open_exact(f"/proc/{name}"))


def _apply_rlimits(budget: Budget, *, keeper_counts: bool) -> None:
    confinement.lower_limit(resource.RLIMIT_NPROC, budget.user_tasks and budget.user_tasks + 1 + keeper_counts)
    confinement.lower_limit(resource.RLIMIT_FSIZE, budget.largest_file)
    if budget.processors:
        os.sched_setaffinity(0, budget.processors)


def _confinement(plan: Plan) -> Callable[[], None]:
    # Scopes would keep a joined guest's commands from the sandbox's other processes. The namespaces still hold.
    rules = (
        confinement.ruleset(plan.landlock_abi, plan.landlock_rules, mounts.open_exact, scoped=not plan.joins)
        if plan.landlock_abi
        else None
    )
    return lambda: confinement.confine(plan.capabilities, rules, plan.seccomp)


def _acceptor(door: int) -> Callable[[], int | None]:
    channel = socket.socket(fileno=door)

    def accept() -> int | None:
        try:
            return next(iter(wire.receive_descriptors(channel, 1)), -1)
        except EOFError:
            return None

    return accept
