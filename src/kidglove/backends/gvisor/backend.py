"""The guest under gVisor, whose own kernel answers every system call."""

from __future__ import annotations

import os
import resource
import sys
import zlib

from kidglove.backends.gvisor import statx_shim
from kidglove.backends.mount_plan import has_image
from kidglove.backends.nested import oci
from kidglove.backends.nested.backend import Nested, installed
from kidglove.core.linux import numbers, seccomp
from kidglove.core.plan import EXCHANGE, FILE, LAYERED, MEMORY, SAVED, SCRATCH, Mount, Runtime
from kidglove.errors import SandboxError
from kidglove.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Spec
    from kidglove.core.plan import Plan

# Unlike Linux, gVisor lets a first process be killed from inside. The guest's second thread has the next id.
_SPARE_THE_GUEST = (seccomp.Rule(("kill", "tkill", "tgkill"), 0, (seccomp.Test(0, (1, 2)),)),)
_NEEDS_IDS = "runsc keeps memory only for root, or for a user with `newuidmap` and a range in /etc/subuid"


class Gvisor(Nested):
    name = "gvisor"
    kernel = "own"
    enforces = Nested.enforces | {"checkpoints"}
    wants_ids = mounts_proc = True
    own_memory = 256 << 20
    own_tasks = 256
    host_tasks_per_task = 4

    def why_unusable(self) -> str | None:
        return (
            None if installed("runsc") else "install runsc in /usr/bin or /usr/local/bin, as with `apt install runsc`"
        )

    def memory_kind(self) -> str:
        """The guest is mapped again from its files, so after an upgrade a snapshot gives only its own files."""
        folder = self.guest().folder
        paths = [*filter(None, [installed("runsc")]), *(f"{folder}/{name}" for name in sorted(os.listdir(folder)))]
        described = repr((__version__, sys.version, *map(os.path.getsize, paths)))
        return f"{self.name}-{zlib.crc32(described.encode()):08x}"

    def plan(self, spec: Spec, *, shift: bool) -> Plan:
        plan = super().plan(spec, shift=shift)
        shim = Mount(FILE, statx_shim.PATH, content=statx_shim.library())
        return plan._replace(
            mounts=(*plan.mounts, shim), landlock_rules=(), seccomp=seccomp.ahead_of(plan.seccomp, _SPARE_THE_GUEST)
        )

    def runtime(self, spec: Spec, plan: Plan) -> Runtime:
        program = installed("runsc")
        assert program
        runsc: tuple[str, ...] = (program, "--root", oci.STATE, "--network=none", "--ignore-cgroups")
        # gVisor caches its root as if nobody else changed it, and asks again each time for any other mount.
        changing = [each for each in plan.mounts if each.kind in (SCRATCH, LAYERED) or each.personal]
        changing = [each for each in changing if each.target != oci.SHARED_MEMORY]
        runsc += ("--file-access=shared",) * has_image(spec)

        # With one user id it runs only as `--rootless`, and then restores nothing.
        has_ids = plan.shift or plan.subordinate
        if spec.memory and not has_ids:
            raise SandboxError(f"the snapshot's processes cannot be restored: {_NEEDS_IDS}")
        runsc += ("--rootless",) * (not has_ids)

        def restore(folder: str) -> tuple[str, ...]:
            return *runsc, "restore", "--image-path", folder, "--bundle", oci.BUNDLE, oci.CONTAINER

        return Runtime(
            name="runsc",
            argv=restore(SAVED) if spec.memory else (*runsc, "run", "--bundle", oci.BUNDLE, oci.CONTAINER),
            stage=(oci.bundle(plan, self.guest(), changing, shares_kernel=False),),
            settings=(
                ("marking_limit", resource.RLIMIT_MEMLOCK),  # It cannot set the usual one.
                ("can_save_deleted", False),
                ("scratch", "/var/tmp"),
                ("most_tasks", spec.policy.limits.or_defaults().pids),
                ("statx_shim", statx_shim.PATH.encode() if numbers.MACHINE == "x86_64" else None),
            ),
            exchange=spec.exchange,
            save=(*runsc, "checkpoint", "--image-path", f"{EXCHANGE}/{MEMORY}", oci.CONTAINER),
            why_no_save=None if has_ids else _NEEDS_IDS,
            resume=restore(f"{EXCHANGE}/{MEMORY}"),  # Saving ends it.
        )
