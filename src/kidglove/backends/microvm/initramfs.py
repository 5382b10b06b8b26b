"""What a VM boots with: a root that holds the core, its plan and the kernel's modules, and a command line."""

from __future__ import annotations

import ctypes
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from kidglove.backends.microvm import kernel_store
from kidglove.backends.microvm.machine import FILES_PORT, LARGEST_TRANSFER, STREAM_PORT, Shape
from kidglove.backends.mount_plan import DEVICES, LINKS
from kidglove.core import operations
from kidglove.core.filesystem import INERT, NO_EXEC, NO_SETUID, PRIVATE, READ_ONLY, restrict
from kidglove.core.linux import numbers
from kidglove.core.linux.settings import read_setting
from kidglove.core.monitor import PROGRAM
from kidglove.core.wire import record as op

# The view is mounted in three ways. With one user the host decides each access, and so knows of read-only mounts too.
# With several, this kernel has to tell them apart. The third is for /usr.
_VIEWS = "/view", "/view-with-users", "/system-view"
# Reading ahead in the background, O_TRUNC within the open, large writes, dropping cached data when a file's time
# changes, lookups side by side, a limit of our own on transfers, and cached links.
_FUSE_FLAGS = 1 << 0 | 1 << 3 | 1 << 5 | 1 << 12 | 1 << 18 | 1 << 22 | 1 << 23
_READ_AHEAD = 1 << 17
_PAGE = 4096
_GROUP = "/sys/fs/cgroup/sandbox"
_SYSTEM_FACTS = ("/sys/devices/system", "/sys/kernel/mm")
_COMMON = "console=ttyS0 quiet panic=-1 reboot=t lsm=landlock,yama audit=0 cryptomgr.notests nomodeset"
_BY_BOARD = {
    "microvm": "pci=off",
    "pc": "",
    "firecracker": "pci=off reboot=k i8042.noaux kidglove_channel=vsock",
}
_READ_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret


def command_line(shape: Shape) -> str:
    """The kernel hands the variables, and all that follows the two dashes, to its first process."""
    emulated = for_emulation() if shape.accelerator == "tcg" else ""
    return f"{_COMMON} {_BY_BOARD[shape.board]} {emulated} rdinit=/init -- vm"


def for_emulation() -> str:
    """An emulator does not speculate, and its timers are too uneven for the kernel to measure the processor by."""
    return f"mitigations=off no_timer_check tsc=reliable tsc_early_khz={_counter_khz()}"


def _counter_khz() -> int:
    """The rate of the host's time-stamp counter, which an emulated VM's clock runs on. Linux does not publish it."""
    import mmap

    try:
        page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    except OSError:
        return round(1000 * float(re.findall(r"cpu MHz\s*: ([\d.]+)", read_setting("/proc/cpuinfo"))[0]))
    page.write(_READ_COUNTER)
    read = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    def sample() -> tuple[int, int]:
        """The one that was least disturbed, of a few."""
        tries = [(time.monotonic_ns(), read(), time.monotonic_ns()) for _ in range(10)]
        return min(tries, key=lambda each: each[2] - each[0])[:2]

    began, first = sample()
    time.sleep(0.05)
    ended, last = sample()
    return (last - first) * 10**6 // (ended - began)


def build() -> bytes:
    modules = {
        f"modules/{path.name}": path.read_bytes() for path in sorted(Path(kernel_store.kernel_folder()).glob("*.ko"))
    }
    return archive({"init": Path(PROGRAM).read_bytes(), "plan": b"".join(boot_plan(list(modules)))} | modules)


def boot_plan(modules: list[str]) -> Iterator[bytes]:
    """All that does not depend on the sandbox, and so can be done before the boot snapshot is taken."""
    yield operations.VERSION + op("step", "readying the kernel") + op("open", "root", "", "/")
    for kind, target in (("devtmpfs", "dev"), ("proc", "proc"), ("sysfs", "sys")):
        yield op("filesystem", "tree", kind, 0) + op("attach_new", "tree", "root", target)
    yield op("filesystem", "cgroups", "cgroup2", 0) + op("attach", "cgroups", "root", "sys/fs/cgroup")
    for name in modules:
        yield op("step", f"the kernel does not take the module {os.path.basename(name)}")
        yield op("open_file", "tree", "root", name, os.O_RDONLY) + op("module", "tree")
    yield op("step", "the kernel has no driver for its channel to the host")
    yield op("vm_port", "files", FILES_PORT) + op("vm_port", "stream", STREAM_PORT)
    yield op("step", "the kernel has no FUSE")
    most = LARGEST_TRANSFER
    settings = struct.pack("<4I2H2IH34x", 7, 31, _READ_AHEAD, _FUSE_FLAGS, 32, 24, most, 1, most // _PAGE)
    for view in _VIEWS:
        options = "rootmode=40000,user_id=0,group_id=0,allow_other" + ",default_permissions" * (view != _VIEWS[0])
        yield op("fuse", view, view, options, settings)
    yield op("step", "starting init") + op("unshare", numbers.NEW_PID) + op("carry", "files", *_VIEWS)

    yield op("write", "cgroups", "cgroup.subtree_control", "+pids")
    yield op("make", "cgroups", "sandbox", stat.S_IFDIR | 0o755, b"") + op("write", "", f"{_GROUP}/cgroup.procs", 0)
    yield op("unshare", numbers.NEW_MOUNT) + operations.LOOPBACK_UP + operations.LOW_PORTS + op("open", "root", "", "/")
    yield op("filesystem", "dev", "tmpfs", NO_SETUID | NO_EXEC, "mode", "755") + op(
        "attach_new", "dev", "root", "own/dev"
    )
    for device in DEVICES:
        yield op("clone", "tree", "", device) + restrict("tree", READ_ONLY)
        yield op("attach_new", "tree", "root", f"own{device}")
    yield from (op("link", "root", f"own{path}", target) for path, target in LINKS if path.startswith("/dev/"))
    yield op("filesystem", "tree", "devpts", NO_SETUID | NO_EXEC, "ptmxmode", "666", "mode", "620", "max", 512)
    yield op("attach_new", "tree", "dev", "pts") + op("make", "dev", "shm", stat.S_IFDIR | 0o755, b"")
    yield op("attributes", "dev", READ_ONLY, PRIVATE, 0, "")
    yield op("filesystem", "tree", "proc", INERT | NO_EXEC) + op("attach_new", "tree", "root", "own/proc")
    yield op("protect_proc", "/own/proc") + op("nested", "stream")


def entering(*, has_users: bool, has_fixed_usr: bool, tasks: int) -> Iterator[bytes]:
    """What init does first when its VM becomes a sandbox."""
    yield op("step", "entering the view") + op("write", "", f"{_GROUP}/pids.max", tasks + 1)
    yield op("open", "view", "", _VIEWS[has_users])
    for source, target in [(f"{_VIEWS[2]}/usr", "/usr")] * has_fixed_usr + [(each, each) for each in _SYSTEM_FACTS]:
        yield op("try", 3) * (target != "/usr") + op("clone", "tree", "", source) + restrict("tree", READ_ONLY | INERT)
        yield op("attach", "tree", "view", target[1:])
    yield op("clone", "tree", "view", "dev/shm") + op("attach", "tree", "", "/own/dev/shm")
    for name in ("dev", "proc"):
        yield op("open", "tree", "", f"/own/{name}") + op("attach", "tree", "view", name)
    umask = read_setting("/proc/self/status").partition("Umask:")[2].split()[0]
    yield op("move_root", "view") + op("close", "view") + op("close", "tree") + op("umask", int(umask, 8))


def archive(files: dict[str, bytes]) -> bytes:
    """In cpio's "newc" format."""
    folders = {str(parent) for name in files for parent in Path(name).parents} | {"dev"}
    entries = [(name, stat.S_IFDIR | 0o755, b"", 0, 0) for name in sorted(folders - {"."})]
    entries += [(name, stat.S_IFREG | 0o755, content, 0, 0) for name, content in files.items()]
    entries += [("dev/console", stat.S_IFCHR | 0o600, b"", 5, 1), ("TRAILER!!!", 0, b"", 0, 0)]
    packed = bytearray()
    for inode, (name, mode, content, major, minor) in enumerate(entries, 1):
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, major, minor, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * len(fields) % fields + name.encode() + b"\0", content):
            packed += part
            packed += bytes(-len(packed) % 4)
    return bytes(packed)
