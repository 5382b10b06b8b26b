"""Confining the bridge, and so the runtime that it starts.

Both live in the sandbox's namespaces and cgroups, as root of a user namespace. Of the host's files they see only the
*stage*: system folders, what the back end adds, and the sandbox's own view.
"""

from __future__ import annotations

import os
import resource
import stat
import sys

from kidglove.backends.launcher.inside import cover_kernel_files
from kidglove.backends.launcher.protective_mounts import Covers
from kidglove.backends.launcher.rootfs import Root, attach
from kidglove.core.linux import mounts, namespaces, privileges, seccomp
from kidglove.core.plan import NAMESPACE_STEP, VIEW, step
from kidglove.guest import confinement

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.plan import Budget, Plan


def enter(plan: Plan, view: Root, kept: list[int]) -> None:
    """Closes every descriptor but those `kept`."""
    assert plan.runtime
    _apply_limits(plan.budget)
    stage = _build(plan, view)
    sys.meta_path.clear()  # The runtime can mount, so an import would run whatever it put there.
    stage.enter()
    with step(NAMESPACE_STEP):
        if plan.runtime.covers_proc:
            cover_kernel_files()
        _lock_mounts(view.user_namespace)
        privileges.die_with_parent()
        # The runtime runs as the same user, and the owner and the proxy believe what the bridge tells them.
        privileges.refuse_tracing()
    confinement.close_all_but(kept)
    if plan.runtime.seccomp:
        seccomp.install(plan.runtime.seccomp)


def _apply_limits(budget: Budget) -> None:
    confinement.lower_limit(resource.RLIMIT_NPROC, budget.user_tasks)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if budget.processors:
        os.sched_setaffinity(0, budget.processors)


def _build(plan: Plan, view: Root) -> Root:
    assert plan.runtime
    with step(NAMESPACE_STEP):
        seen = mounts.clone(view.descriptor)
        mounts.follow(seen)  # Later covers arrive, and nothing goes back.
        namespaces.unshare(namespaces.MOUNT | namespaces.CGROUP)
        mounts.stop_propagation()
        mounts.drop_top_of_root()  # this namespace's copy of the view
    stage = Root(plan._replace(mounts=plan.runtime.stage, overlays=()), view.shift, None)
    stage.build()
    if plan.runtime.name == "runc":
        with step("mounting runc"):
            _spare_runc_its_copy(stage, plan.runtime.argv[0])
    Covers(stage).apply(plan.runtime.protective_mounts)
    with step("handing over the view"):
        attach(seen, mounts.open_beneath(stage.descriptor, VIEW[1:]))
        # The keeper's own mounts hang there. They must come along, since pins are among them, but stay out of reach.
        attach(mounts.create("tmpfs", mounts.READ_ONLY, mode="555"), mounts.open_beneath(seen, "proc"))
    return stage


def _spare_runc_its_copy(stage: Root, program: str) -> None:
    """runc guards its file by remounting it as just `ro`. Where `nosuid` or `nodev` is locked, it copies the file.

    Neither flag means anything for an ordinary file, so this one gets a mount without them. `ro` is locked as ever.
    """
    file = mounts.open_exact(program)
    mode = os.fstat(file).st_mode
    if stat.S_ISREG(mode) and not mode & (stat.S_ISUID | stat.S_ISGID):
        tree = mounts.clone(file)
        mounts.restrict(tree, mounts.READ_ONLY)
        attach(tree, mounts.open_beneath(stage.descriptor, program[1:]))


def _lock_mounts(user_namespace: int | None) -> None:
    """From a user namespace further down, no mount can be taken off or made writable."""
    if user_namespace is None:
        namespaces.unshare_as_self(namespaces.MOUNT, as_root=True)
    else:
        os.setgroups([])
        namespaces.enter(user_namespace)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        namespaces.unshare(namespaces.MOUNT)
