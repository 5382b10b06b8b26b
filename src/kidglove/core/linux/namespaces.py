"""Creating and entering namespaces."""

import _socket
import ctypes
import fcntl
import os

from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import checked, libc, syscall

MOUNT = 0x00020000
CGROUP = 0x02000000
UTS = 0x04000000
IPC = 0x08000000
USER = 0x10000000
PID = 0x20000000
NETWORK = 0x40000000
ALL = MOUNT | CGROUP | UTS | IPC | USER | PID | NETWORK

_CLONE_VM = 0x100
_LONGEST_HOLD = 5  # seconds. Should its parent be killed, a holder ends by itself and lets go of their descriptors.
_SIGKILL = 9
_SIGCHLD = 17
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


_Stack = ctypes.c_char * (1 << 14)
_clone, _sleep = getattr(libc, "clone", None), libc.sleep  # macOS must be able to import this


def unshare(kinds: int) -> None:
    syscall("unshare", kinds)


def enter(namespace: int) -> None:
    syscall("setns", namespace, 0)


class children_stay_outside:
    """For a while, children are born in this process's own PID namespace again. Needs root."""

    def __enter__(self) -> None:
        self._theirs = os.open("/proc/self/ns/pid_for_children", os.O_RDONLY)
        ours = os.open("/proc/self/ns/pid", os.O_RDONLY)
        enter(ours)
        os.close(ours)

    def __exit__(self, *_: object) -> None:
        enter(self._theirs)
        os.close(self._theirs)


def unshare_as_self(kinds: int, *, as_root: bool = False) -> None:
    """Unshare along with a user namespace in which only this process's own user and group exist."""
    user, group = os.geteuid(), os.getegid()
    unshare(USER | kinds)
    write_setting("/proc/self/setgroups", "deny")
    write_setting("/proc/self/uid_map", f"{0 if as_root else user} {user} 1")
    write_setting("/proc/self/gid_map", f"{0 if as_root else group} {group} 1")


def create_user_namespace(user_map: str, group_map: str) -> int:
    """Return a descriptor of a new user namespace. Needs root."""
    with _Holder(USER) as holder:
        write_setting(f"{holder}/uid_map", user_map)
        write_setting(f"{holder}/gid_map", group_map)
        return os.open(f"{holder}/ns/user", os.O_RDONLY)


class _Holder:
    """A namespace can only be born with a process. This one shares our memory, to spare a fork, and only waits."""

    def __init__(self, kinds: int) -> None:
        assert _clone
        self._stack = _Stack()
        top = ctypes.c_void_p((ctypes.addressof(self._stack) + len(self._stack)) & ~0xF)
        self._pid = checked("clone", _clone(_sleep, top, _CLONE_VM | kinds | _SIGCHLD, _LONGEST_HOLD))

    def __enter__(self) -> str:
        return f"/proc/{self._pid}"

    def __exit__(self, *_: object) -> None:
        os.kill(self._pid, _SIGKILL)
        os.waitpid(self._pid, 0)


def bring_up_loopback() -> None:
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        request = b"lo".ljust(16, b"\0") + _IFF_UP.to_bytes(24, "little")
        fcntl.ioctl(probe.fileno(), _SIOCSIFFLAGS, request)
    finally:
        probe.close()
