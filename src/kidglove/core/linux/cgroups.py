"""Control groups, v1 and v2. Groups are only ever made beneath the one that kidglove was started in."""

from __future__ import annotations

import os

from kidglove.core.linux.settings import read_setting, write_setting
from kidglove.record import Record

CONTROLLERS = ("memory", "pids", "cpu")
_PREFIX = "kidglove-"
_CLIENT_LEAF = "kidglove.owner"
_CPU_PERIOD = 100_000


class Parent(Record):
    """A group in which we may make children for one controller."""

    controller: str
    path: str
    version: int


def own_groups(membership: str, mountinfo: str) -> dict[str, Parent]:
    """Where this process is for each controller, given /proc/self/cgroup and /proc/self/mountinfo."""
    paths = {}
    for line in membership.splitlines():
        _, names, path = line.split(":", 2)
        paths.update(dict.fromkeys(names.split(","), path))
    found: dict[str, Parent] = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - cgroup")
        if not filesystem:
            continue
        root, folder = mount.split(" ")[3:5]
        version = 2 if filesystem.startswith("2") else 1
        for controller in CONTROLLERS:
            # A controller that a v1 hierarchy holds is absent from v2.
            if version == 1 and controller in filesystem.split(" ")[-1].split(","):
                own = paths.get(controller)
            elif version == 2 and controller not in paths:
                own = paths.get("")
            else:
                continue
            if own and (own + "/").startswith(root.rstrip("/") + "/") and "/.." not in own:
                found[controller] = Parent(controller, os.path.normpath(f"{folder}/{own[len(root) :]}"), version)
    return found


def delegated() -> dict[str, Parent]:
    """The controllers that we may use, making a delegated v2 group ready if need be."""
    try:
        groups = own_groups(read_setting("/proc/self/cgroup"), read_setting("/proc/self/mountinfo"))
    except OSError:
        return {}
    usable = {}
    for controller, group in groups.items():
        path = group.path.removesuffix("/" + _CLIENT_LEAF)
        if os.access(path, os.W_OK) and (group.version == 1 or _enable(path, controller)):
            usable[controller] = group._replace(path=path)
    return usable


def _enable(path: str, controller: str) -> bool:
    try:
        # No process can join a new child of a threaded group, whatever is enabled. The top group has no type.
        if os.path.exists(f"{path}/cgroup.type") and read_setting(f"{path}/cgroup.type").strip() != "domain":
            return False
        if controller in read_setting(f"{path}/cgroup.subtree_control").split():
            return True
        members = {int(pid) for pid in read_setting(f"{path}/cgroup.procs").split()}
        # A v2 group holds processes or limited children, never both, and we move nobody else's process.
        if controller not in read_setting(f"{path}/cgroup.controllers").split() or not members <= {os.getpid()}:
            return False
        os.makedirs(f"{path}/{_CLIENT_LEAF}", exist_ok=True)
        for pid in members:
            write_setting(f"{path}/{_CLIENT_LEAF}/cgroup.procs", pid)
        write_setting(f"{path}/cgroup.subtree_control", f"+{controller}")
    except OSError:
        return False
    return True


def remove_abandoned(parents: dict[str, Parent]) -> int:
    """Remove the groups of clients that are gone, and count them. The kernel refuses for one still in use."""
    removed = 0
    for path in {parent.path for parent in parents.values()}:
        for name in os.listdir(path):
            client = name.removeprefix(_PREFIX).partition("-")[0]
            if name.startswith(_PREFIX) and client.isdigit() and not os.path.exists(f"/proc/{client}"):
                try:
                    os.rmdir(f"{path}/{name}")
                except OSError:
                    continue
                removed += 1
    return removed


def new_name() -> str:
    """For one sandbox's groups."""
    return f"{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"


def paths_for(amounts: tuple[tuple[Parent, float], ...], name: str) -> dict[str, int]:
    """Each group's path and version. Several controllers may share one."""
    return {f"{parent.path}/{name}": parent.version for parent, _ in amounts}


def settings(parent: Parent, amount: float) -> list[tuple[str, str, bool]]:
    """The files that set a limit, their content, and whether a kernel may lack them."""
    v1, whole, quota = parent.version == 1, str(int(amount)), str(round(amount * _CPU_PERIOD))
    if parent.controller == "memory" and v1:
        return [("memory.limit_in_bytes", whole, False), ("memory.memsw.limit_in_bytes", whole, True)]
    if parent.controller == "memory":
        return [("memory.max", whole, False), ("memory.swap.max", "0", True)]
    if parent.controller == "pids":
        return [("pids.max", whole, False)]
    return [("cpu.cfs_quota_us", quota, False) if v1 else ("cpu.max", f"{quota} {_CPU_PERIOD}", False)]


def counter(parent: Parent) -> tuple[str, str] | None:
    """The file that says how often the kernel has enforced the limit, and the start of that line."""
    if parent.controller == "memory":
        return "memory.oom_control" if parent.version == 1 else "memory.events", "oom_kill "
    return ("pids.events", "max ") if parent.controller == "pids" else None


def hits(amounts: tuple[tuple[Parent, float], ...], name: str) -> dict[str, int]:
    found = {}
    for parent, _ in amounts:
        if source := counter(parent):
            try:
                text = read_setting(f"{parent.path}/{name}/{source[0]}")
            except OSError:
                continue  # The sandbox has ended.
            found[parent.controller] = int(f"\n{text}".partition(f"\n{source[1]}")[2].split()[0])
    return found
