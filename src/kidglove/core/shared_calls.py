"""What the supervisor hears besides file calls, and what is refused outright, in a sandbox that has no namespaces.

They bind commands, and not the supervisor. A call is either decided here by its registers, or made by the supervisor
from its own copy of what lies in memory.
"""

import errno

from kidglove.core.linux.seccomp import Rule, Test, any_bit, heard, unless_null

_WHOLE = 0xFFFFFFFF
_AF_UNIX, _AF_INET, _AF_NETLINK = 1, 2, 16
_STREAM, _SEQPACKET, _KIND_OF_SOCKET = 1, 5, 0xF
_IP, _TCP, _FASTOPEN_CONNECT, _MSG_FASTOPEN = 0, 6, 30, 0x20000000
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_SET_DUMPABLE = 4
_WRITES, _FIEMAP, _CLONES = 0x40000000, 0xC020660B, (0x40049409, 0x4020940D)


_FILES = (
    heard("open openat utimensat utime utimes futimesat execveat chdir getcwd statfs inotify_add_watch"),
    Rule(("getxattrat", "listxattrat"), errno.ENOSYS),
    # A file that is open only for reading can be given flags, made read-only for ever, or on Btrfs lose a subvolume.
    Rule(
        ("ioctl",),
        errno.ENOTTY,
        (
            Test(1, tuple(_WRITES | ord(each) << 8 for each in "fvX"), _WRITES | 0xFF00),
            Test(1, (_FIEMAP,), negate=True),
        ),
    ),
    Rule(("ioctl",), errno.ENOTTY, (Test(1, (0x9400,), 0xFF00), Test(1, _CLONES, negate=True))),
    # The supervisor could not read such a process. Landlock still keeps it from other sandboxes.
    Rule(("prctl",), 0, (Test(0, (_SET_DUMPABLE,)), Test(1, (0,)))),
)
_NETWORK = (
    # Programs do without IPv6, as they must in most containers.
    Rule(("socket",), errno.EAFNOSUPPORT, (Test(0, (_AF_UNIX, _AF_INET, _AF_NETLINK), negate=True),)),
    Rule(("socketpair",), errno.EAFNOSUPPORT, (Test(0, (_AF_UNIX,), negate=True),)),
    heard("socketpair", Test(1, (_STREAM, _SEQPACKET), _KIND_OF_SOCKET, negate=True)),
    # These connect a socket by sending on it.
    Rule(("sendto", "sendmmsg"), errno.EOPNOTSUPP, (any_bit(3, _MSG_FASTOPEN),)),
    Rule(("sendmsg",), errno.EOPNOTSUPP, (any_bit(2, _MSG_FASTOPEN),)),
    Rule(("setsockopt",), errno.ENOPROTOOPT, (Test(1, (_TCP,)), Test(2, (_FASTOPEN_CONNECT,)))),
    # Resolvers give up if they cannot set these on what they take for a UDP socket.
    Rule(("setsockopt",), 0, (Test(1, (_IP,)),)),
    heard("socket connect listen getsockname getpeername recvmsg"),
    *unless_null("sendto recvfrom", 4),
)
_PROCESSES = (
    heard(
        "kill tkill rt_sigqueueinfo sched_setscheduler sched_setparam sched_setattr sched_setaffinity",
        any_bit(0, _WHOLE),
    ),
    heard("tgkill rt_tgsigqueueinfo pidfd_send_signal"),
    heard("setpgid", any_bit(1, _WHOLE)),
    # For one process only, and not for all of a group's or of the user's.
    Rule(("setpriority",), tests=(Test(0, (0,), negate=True),)),
    Rule(("ioprio_set",), tests=(Test(0, (1,), negate=True),)),
    heard("setpriority ioprio_set", any_bit(1, _WHOLE)),
    # A descriptor's owner is sent a signal. Only the first of these names it in a register.
    heard("fcntl", Test(1, (_F_SETOWN,))),
    Rule(("fcntl",), errno.EINVAL, (Test(1, (_F_SETOWN_EX,)),)),
    Rule(("ioctl",), errno.ENOTTY, (Test(1, (_FIOSETOWN, _SIOCSPGRP)),)),
    # The host's shared memory, semaphores and queues.
    Rule(("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"), errno.ENOSYS),
    Rule(("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"), errno.ENOSYS),
)
RULES = _FILES + _NETWORK + _PROCESSES
