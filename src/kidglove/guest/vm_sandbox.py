"""The child of a VM's first process. It moves into the view, takes on the limits, and becomes the guest."""

from __future__ import annotations

import marshal
import os
import stat

from kidglove.core.linux import namespaces
from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import syscall
from kidglove.guest import nested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# The view is mounted in three ways. With one user the host decides each access, and so knows of read-only mounts too.
# With several, this kernel has to tell them apart. The third is for /usr.
VIEW, VIEW_WITH_USERS, SYSTEM_VIEW = "/view", "/view-with-users", "/system-view"
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND, _MOVE, _RECURSIVE = 1, 2, 4, 8, 32, 4096, 8192, 16384
INERT = _NO_SETUID | _NO_DEVICES
_GROUP = "/sys/fs/cgroup/sandbox"
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    **{name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))},
}
_SYSTEM_FACTS = ("/sys/devices/system", "/sys/kernel/mm")
_OWN_THREADS = 2


def mount(source: str, target: str, flags: int = 0, options: str = "") -> None:
    try:
        syscall("mount", source.encode(), target.encode(), source.encode(), flags, options.encode())
    except OSError as error:
        raise OSError(error.errno, f"cannot mount {source} on {target}: {os.strerror(error.errno or 0)}") from None


def _bind_read_only(source: str, target: str) -> None:
    mount(source, target, _BIND)
    mount(source, target, _REMOUNT | _BIND | _READ_ONLY | INERT)


def view_for(settings: dict[str, Any]) -> str:
    return VIEW_WITH_USERS if settings["has_users"] else VIEW


def main(first_process: int, stream: int) -> NoReturn:
    """It tells the `first_process` when it is ready, and is sent its settings once the VM is to be a sandbox."""
    namespaces.unshare(namespaces.MOUNT)
    namespaces.bring_up_loopback()
    _make_devices("/own/dev")
    _make_processes("/own/proc")
    write_setting("/sys/fs/cgroup/cgroup.subtree_control", "+pids")
    os.mkdir(_GROUP)
    write_setting(f"{_GROUP}/cgroup.procs", 0)
    os.write(first_process, b".")
    with open(first_process, "rb") as told:
        settings = marshal.loads(told.read())
    write_setting(f"{_GROUP}/pids.max", settings["pids"] + _OWN_THREADS)
    _enter(view_for(settings), settings["has_fixed_usr"])
    os.umask(settings["umask"])
    nested.main(stream, stream)


def _make_devices(folder: str) -> None:
    os.makedirs(folder)
    mount("tmpfs", folder, _NO_SETUID | _NO_EXEC, "mode=755")
    for name, numbers in _DEVICES.items():
        os.mknod(f"{folder}/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"{folder}/{name}", 0o666)
    for name, target in _LINKS.items():
        os.symlink(target, f"{folder}/{name}")
    for name in ("pts", "shm"):
        os.mkdir(f"{folder}/{name}")
    mount("tmpfs", folder, _REMOUNT | _READ_ONLY | _NO_SETUID | _NO_EXEC)
    mount("devpts", f"{folder}/pts", _NO_SETUID | _NO_EXEC, "ptmxmode=666,mode=620,max=512")


def _make_processes(folder: str) -> None:
    """User 0 owns the kernel's settings, and would need no capability to write them."""
    os.makedirs(folder)
    mount("proc", folder, INERT | _NO_EXEC)
    for name in os.listdir(folder):
        mode = os.lstat(f"{folder}/{name}").st_mode
        if not name.isdigit() and (stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and mode & stat.S_IWUSR)):
            _bind_read_only(f"{folder}/{name}", f"{folder}/{name}")
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)


def _enter(view: str, has_fixed_usr: bool) -> None:
    if has_fixed_usr:
        _bind_read_only(f"{SYSTEM_VIEW}/usr", f"{view}/usr")
    mount(f"{view}/dev/shm", "/own/dev/shm", _BIND)
    for name in ("dev", "proc"):
        mount(f"/own/{name}", f"{view}/{name}", _MOVE)
    for folder in _SYSTEM_FACTS:
        if os.path.realpath(view + folder) == view + folder and os.path.isdir(view + folder):
            _bind_read_only(folder, view + folder)
    os.chdir(view)
    mount(".", "/", _MOVE)
    os.chroot(".")
    os.chdir("/")
