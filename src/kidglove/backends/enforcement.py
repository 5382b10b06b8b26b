"""Choosing how each limit is enforced: by a cgroup where one is delegated, else by an rlimit or a watchdog."""

from __future__ import annotations

import os

from kidglove.core.plan import Budget
from kidglove.errors import PolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.linux.cgroups import Parent
    from kidglove.policy.model import Limits

DELEGATE = "systemd-run --user --scope -p Delegate=yes"


def budget(limits: Limits, cgroups: dict[str, Parent], largest_file: int | None, *, own_user: bool) -> Budget:
    """`own_user`: the sandbox has a user namespace, so that RLIMIT_NPROC counts only its processes."""
    amounts = {
        "memory": limits.memory,
        "pids": None if limits.pids is None else limits.pids + 1,  # init is in the group too
        "cpu": limits.cpus,
    }
    watched_pids = None if "pids" in cgroups else limits.pids
    return Budget(
        cgroups=tuple((cgroups[name], amount) for name, amount in amounts.items() if amount and name in cgroups),
        watched_memory=None if "memory" in cgroups else limits.memory,
        watched_pids=watched_pids,
        user_tasks=watched_pids if own_user else None,
        processors=() if "cpu" in cgroups else _processors(limits.cpus),
        largest_file=largest_file,
    )


def _processors(cpus: float | None) -> tuple[int, ...]:
    available = sorted(os.sched_getaffinity(0))
    if cpus is None or cpus >= len(available):
        return ()
    if cpus != int(cpus):
        raise PolicyError(
            f"limits.cpus = {cpus:g} cannot be enforced: without a delegated cgroup only whole processors can be"
            f" handed out. Give a whole number, or start kidglove under `{DELEGATE}`"
        )
    # A random first one spreads sandboxes over the machine.
    first = int.from_bytes(os.urandom(2), "little")
    return tuple(available[(first + step) % len(available)] for step in range(int(cpus)))


def describe(cgroups: dict[str, Parent], *, own_user: bool) -> dict[str, str]:
    """The mechanism behind each limit, in words."""
    fallbacks = {
        "memory": "watchdog",
        "pids": "rlimit and watchdog" if own_user else "watchdog",
        "cpu": "processor affinity (whole numbers only)",
    }
    return {name: f"cgroup v{cgroups[name].version}" if name in cgroups else way for name, way in fallbacks.items()}
