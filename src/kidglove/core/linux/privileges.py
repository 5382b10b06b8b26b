"""Giving up privileges, and other settings of the calling process."""

import errno

from kidglove.core.linux.syscall import syscall, words

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_HEADER = words(0x20080522)  # version 3, this process
_SIGKILL = 9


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


def refuse_tracing() -> None:
    """Other processes of the same user can no longer read our memory or take our descriptors."""
    syscall("prctl", _PR_SET_DUMPABLE, 0)


def die_with_parent() -> None:
    """A change of user clears this, and it never fires if the parent is already gone."""
    syscall("prctl", _PR_SET_PDEATHSIG, _SIGKILL)


def adopt_orphans() -> None:
    syscall("prctl", _PR_SET_CHILD_SUBREAPER, 1)
