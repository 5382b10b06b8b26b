"""The system calls that a sandbox may not make, and why."""

from __future__ import annotations

import errno
import os
import stat

from kidglove.core.linux.numbers import EVERY_NAMESPACE
from kidglove.core.linux.seccomp import Rule, Test, any_bit, compile_rules

_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_NETLINK_ROUTE = 0
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_CLONE_NEWTIME = 0x80
_O_TMPFILE = 0o20000000

_ALWAYS = (
    # Mounts are what keeps files read-only and masked.
    Rule(("mount", "umount2", "pivot_root", "chroot", "setns", "open_by_handle_at")),
    Rule(
        (
            "open_tree",
            "open_tree_attr",
            "move_mount",
            "mount_setattr",
            "fsopen",
            "fsconfig",
            "fsmount",
            "fspick",
        )
    ),
    # A new user namespace would bring capabilities back, and with them much more of the kernel to attack.
    Rule(("clone",), tests=(any_bit(0, EVERY_NAMESPACE),)),
    Rule(("unshare",), tests=(any_bit(0, EVERY_NAMESPACE | _CLONE_NEWTIME),)),
    # A filter cannot read clone3's flags, and never sees what io_uring does. Libraries fall back from both.
    Rule(("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register"), errno.ENOSYS),
    # The session keyring is inherited and may hold the user's credentials.
    Rule(("keyctl", "add_key", "request_key"), errno.ENOSYS),
    # Open to ordinary users on some systems, and common steps of kernel exploits.
    Rule(("bpf", "perf_event_open", "userfaultfd", "fanotify_init", "syslog", "uselib")),
    # These need a capability that commands lack. Refusing them here is a second lock.
    Rule(("init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot")),
    Rule(("swapon", "swapoff", "acct", "quotactl", "quotactl_fd", "iopl", "ioperm")),
    # Typing into a terminal.
    Rule(("ioctl",), tests=(Test(1, (_TIOCSTI, _TIOCLINUX)),)),
    # Changing the limits of another process, such as init.
    Rule(("prlimit64",), tests=(any_bit(0, 0xFFFFFFFF), any_bit(2, 0xFFFFFFFF))),
    Rule(("prlimit64",), tests=(any_bit(0, 0xFFFFFFFF), Test(2, (0,), negate=True, high=True))),
    Rule(("socket",), errno.EPROTONOSUPPORT, (Test(0, (_AF_NETLINK,)), Test(2, (_NETLINK_ROUTE,), negate=True))),
)


def _only_families(*families: int, error: int) -> Rule:
    return Rule(("socket",), error, (Test(0, families, negate=True),))


def _no_files_with(bit: int) -> tuple[Rule, ...]:
    return (
        Rule(("chmod", "fchmod", "creat", "mknod"), tests=(any_bit(1, bit),)),
        Rule(("fchmodat", "fchmodat2", "mknodat"), tests=(any_bit(2, bit),)),
        Rule(("open",), tests=(any_bit(1, os.O_CREAT | _O_TMPFILE), any_bit(2, bit))),
        Rule(("openat",), tests=(any_bit(2, os.O_CREAT | _O_TMPFILE), any_bit(3, bit))),
    )


GROUPS: dict[str, tuple[Rule, ...]] = {
    # Some families, vsock above all, pass through a network namespace.
    "own network": (_only_families(_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK, error=errno.EAFNOSUPPORT),),
    # A setuid file left in the workspace would hand root to every user of the host.
    "no setuid files": _no_files_with(stat.S_ISUID),
    # And a setgid one would hand them any group, where a command can choose a file's group.
    "no setgid files": _no_files_with(stat.S_ISGID),
    # A filter cannot read its mode, so it goes with those two. A supervisor needs it, and closes it to commands itself.
    "no openat2": (Rule(("openat2",), errno.ENOSYS),),
    # `tar` and `cp -a` take user 0 to mean that they can give files away, and fail if they cannot.
    # So does xterm, with choosing its groups. The call is not made.
    "one owner": (Rule(("chown", "fchown", "lchown", "fchownat", "setgroups"), 0),),
    # The processors that a command may use are its CPU limit.
    "fixed processors": (Rule(("sched_setaffinity",), 0),),
}

_compiled: dict[tuple[str, ...], bytes] = {}


def rules(*groups: str) -> tuple[Rule, ...]:
    return _ALWAYS + tuple(rule for group in groups for rule in GROUPS[group])


def program(*groups: str) -> bytes:
    if groups not in _compiled:
        _compiled[groups] = compile_rules(rules(*groups))
    return _compiled[groups]
