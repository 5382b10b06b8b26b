"""Control groups, v1 and v2. Groups are only ever made beneath the one that kidglove was started in."""

from __future__ import annotations

import errno
import os

from kidglove.core.linux.settings import read_setting, write_setting
from kidglove.record import Record

CONTROLLERS = ("memory", "pids", "cpu")
_PREFIX = "kidglove-"
_OWNER_LEAF = "kidglove.owner"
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


def delegated(our_processes: set[int]) -> dict[str, Parent]:
    """The controllers that we may use, making a delegated v2 group ready if need be."""
    try:
        groups = own_groups(read_setting("/proc/self/cgroup"), read_setting("/proc/self/mountinfo"))
    except OSError:
        return {}
    usable = {}
    for controller, group in groups.items():
        path = group.path.removesuffix("/" + _OWNER_LEAF)
        if os.access(path, os.W_OK) and (group.version == 1 or _enable(path, controller, our_processes)):
            usable[controller] = group._replace(path=path)
    return usable


def _enable(path: str, controller: str, our_processes: set[int]) -> bool:
    try:
        # No process can join a new child of a threaded group, whatever is enabled. The top group has no type.
        if os.path.exists(f"{path}/cgroup.type") and read_setting(f"{path}/cgroup.type").strip() != "domain":
            return False
        if controller in read_setting(f"{path}/cgroup.subtree_control").split():
            return True
        members = {int(pid) for pid in read_setting(f"{path}/cgroup.procs").split()}
        # A v2 group holds processes or limited children, never both, and we move nobody else's process.
        if controller not in read_setting(f"{path}/cgroup.controllers").split() or not members <= our_processes:
            return False
        os.makedirs(f"{path}/{_OWNER_LEAF}", exist_ok=True)
        for pid in members:
            write_setting(f"{path}/{_OWNER_LEAF}/cgroup.procs", pid)
        write_setting(f"{path}/cgroup.subtree_control", f"+{controller}")
    except OSError:
        return False
    return True


def remove_abandoned(parents: dict[str, Parent]) -> int:
    """Remove the groups of owners that are gone, and count them. The kernel refuses for one still in use."""
    removed = 0
    for path in {parent.path for parent in parents.values()}:
        for name in os.listdir(path):
            owner = name.removeprefix(_PREFIX).partition("-")[0]
            if name.startswith(_PREFIX) and owner.isdigit() and not os.path.exists(f"/proc/{owner}"):
                try:
                    os.rmdir(f"{path}/{name}")
                except OSError:
                    continue
                removed += 1
    return removed


class Groups:
    """One sandbox's groups. Holds descriptors, so it works on after the root has changed.

    Groups that are `borrowed`, by name, exist already and are their maker's to remove.
    """

    def __init__(self, owner: int, *, borrowed: str = "") -> None:
        self.name = borrowed or f"{_PREFIX}{owner}-{os.urandom(4).hex()}"
        self._is_borrowed = bool(borrowed)
        self._parents: dict[str, int] = {}
        self._entrances: dict[str, int] = {}
        self.counters: dict[str, HitCounter] = {}

    def expect_in(self, parent: Parent) -> None:
        """`remove` will look there, whichever process has made the group."""
        if parent.path not in self._parents:
            self._parents[parent.path] = os.open(parent.path, os.O_PATH)

    def limit(self, amounts: tuple[tuple[Parent, float], ...]) -> None:
        """Each is bytes of memory, a number of tasks, or a number of processors."""
        for parent, amount in amounts:
            self._limit(parent, amount)

    def _limit(self, parent: Parent, amount: float) -> None:
        path = f"{parent.path}/{self.name}"
        v1 = parent.version == 1
        if path not in self._entrances:
            if not self._is_borrowed:
                os.mkdir(path)
            # Moving one thread by `tasks` spares a machine-wide lock that takes tens of milliseconds.
            self._entrances[path] = os.open(f"{path}/{'tasks' if v1 else 'cgroup.procs'}", os.O_WRONLY)
        if parent.controller == "memory":
            write_setting(f"{path}/{'memory.limit_in_bytes' if v1 else 'memory.max'}", int(amount))
            swap = f"{path}/{'memory.memsw.limit_in_bytes' if v1 else 'memory.swap.max'}"
            if os.path.exists(swap):
                write_setting(swap, int(amount) if v1 else 0)
            events = "memory.oom_control" if v1 else "memory.events"
            self.counters["memory"] = HitCounter(f"{path}/{events}", b"oom_kill")
        elif parent.controller == "pids":
            write_setting(f"{path}/pids.max", int(amount))
            self.counters["pids"] = HitCounter(f"{path}/pids.events", b"max")
        elif v1:
            write_setting(f"{path}/cpu.cfs_quota_us", round(amount * _CPU_PERIOD))
        else:
            write_setting(f"{path}/cpu.max", f"{round(amount * _CPU_PERIOD)} {_CPU_PERIOD}")

    def join(self) -> None:
        """Move the calling process, which must have one thread, into the groups."""
        for entrance in self._entrances.values():
            os.write(entrance, b"0")

    def remove(self) -> bool:
        """False while the kernel still counts a dying process in one of them."""
        for path, parent in [] if self._is_borrowed else list(self._parents.items()):
            try:
                os.rmdir(self.name, dir_fd=parent)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
            del self._parents[path]
        return True


class HitCounter:
    """How often the kernel has enforced a limit."""

    def __init__(self, path: str, key: bytes) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._key = key

    def __call__(self) -> int:
        fields = os.pread(self.descriptor, 512, 0).split()
        return int(fields[fields.index(self._key) + 1])
