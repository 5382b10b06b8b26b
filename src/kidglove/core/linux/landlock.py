"""Landlock: file rules that a process puts on itself and all its descendants."""

import os
import stat

from kidglove.core.linux.syscall import syscall, words

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
LIST = 1 << 3
REMOVE_FOLDER = 1 << 4
REMOVE_FILE = 1 << 5
MAKE_FOLDER = 1 << 7
MAKE_FILE = 1 << 8
MAKE_SOCKET = 1 << 9
MAKE_FIFO = 1 << 10
MAKE_LINK = 1 << 12
MOVE = 1 << 13
TRUNCATE = 1 << 14
CONTROL_DEVICE = 1 << 15
CONNECT = 1 << 16  # to a named socket whose listener is outside the sandbox

READ = EXECUTE | READ_FILE | LIST
EDIT = READ_FILE | WRITE_FILE | TRUNCATE
WRITE = READ | EDIT | REMOVE_FOLDER | REMOVE_FILE | MAKE_FOLDER | MAKE_FILE | MAKE_SOCKET | MAKE_FIFO | MAKE_LINK | MOVE
FOR_FILES = EXECUTE | EDIT | CONTROL_DEVICE | CONNECT

# The first ABI with each ability.
ABI_MOVE = 2
ABI_TRUNCATE = 3
ABI_DEVICES = 5
ABI_SCOPES = 6
ABI_SOCKETS = 9

_LATER_RIGHTS = {MOVE: ABI_MOVE, TRUNCATE: ABI_TRUNCATE, CONTROL_DEVICE: ABI_DEVICES, CONNECT: ABI_SOCKETS}
SCOPES = 0b11  # abstract sockets and signals
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1


def abi() -> int:
    """The kernel's Landlock version, or 0 without Landlock."""
    try:
        return syscall("landlock_create_ruleset", 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def handled(version: int) -> int:
    """All the rights that it can deny."""
    return MOVE - 1 + sum(right for right, first in _LATER_RIGHTS.items() if version >= first)


class Ruleset:
    """Denies everything that `version` can deny, except what is allowed by a rule."""

    def __init__(self, version: int, *, scoped: bool = True) -> None:
        self._handled = handled(version)
        scopes = SCOPES if scoped and version >= ABI_SCOPES else 0
        self.descriptor = syscall("landlock_create_ruleset", words(self._handled, 0, scopes), 24)

    def allow(self, handle: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(handle).st_mode):
            rights &= FOR_FILES
        if rights & self._handled:
            rule = words(rights & self._handled, handle)
            syscall("landlock_add_rule", self.descriptor, _RULE_PATH_BENEATH, rule)

    def enforce(self) -> None:
        syscall("landlock_restrict_self", self.descriptor)
        os.close(self.descriptor)
