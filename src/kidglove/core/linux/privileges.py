"""Giving up privileges, and other settings of the calling process."""

import ctypes
import errno

from kidglove.core.linux.syscall import syscall, words

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_HEADER = words(0x20080522)  # version 3, this process
_Capabilities = ctypes.c_char * 24
_SIGKILL = 9

NAMES = ("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
OVER_FILES = 1 << 1 | 1 << 3  # DAC_OVERRIDE, FOWNER
TO_CHANGE_USER = 1 << 6 | 1 << 7  # SETGID, SETUID
OVER_USERS = 1 << 0 | 1 << 4 | 1 << 5 | 1 << 6 | 1 << 7  # CHOWN, FSETID, KILL, SETGID, SETUID


def drop_all(*, but: int = 0) -> None:
    """Hold no other capability, and never gain one, not even by running a setuid program or as user 0."""
    for capability in range(64):
        if but >> capability & 1:
            continue
        try:
            syscall("prctl", _PR_CAPBSET_DROP, capability)
        except OSError as error:
            # EINVAL: past the last one. EPERM: an ordinary user, for whom the next line is enough.
            if error.errno not in (errno.EINVAL, errno.EPERM):
                raise
            break
    syscall("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    syscall("capset", _CAPABILITY_HEADER, but.to_bytes(4, "little") * 2 + bytes(16))


def create_files_as(owner: int) -> None:
    """Have new files belong to this user and group, while keeping root's powers."""
    held = _Capabilities()
    syscall("capget", _CAPABILITY_HEADER, held)
    syscall("setfsgid", owner)
    syscall("setfsuid", owner)
    syscall("capset", _CAPABILITY_HEADER, held)


def refuse_tracing() -> None:
    """Other processes of the same user can no longer read our memory or take our descriptors."""
    syscall("prctl", _PR_SET_DUMPABLE, 0)


def die_with_parent() -> None:
    """A change of user clears this, and it never fires if the parent is already gone."""
    syscall("prctl", _PR_SET_PDEATHSIG, _SIGKILL)


def set_name(name: bytes) -> None:
    syscall("prctl", _PR_SET_NAME, name)


def adopt_orphans() -> None:
    syscall("prctl", _PR_SET_CHILD_SUBREAPER, 1)
