"""The last steps before a guest runs a command, on whatever kernel it finds itself."""

from __future__ import annotations

import os
import resource

from kidglove.core.linux import landlock, privileges, seccomp
from kidglove.core.posix import close_from

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def lower_limit(kind: int, value: int | None) -> None:
    hard = resource.getrlimit(kind)[1]
    if value and (hard == resource.RLIM_INFINITY or value < hard):
        resource.setrlimit(kind, (value, value))


def ruleset(
    abi: int, rules: tuple[tuple[str, int], ...], opener: Callable[[str], int], *, scoped: bool = True
) -> landlock.Ruleset:
    """The rules' paths are opened now, before any command can have changed where they lead."""
    made = landlock.Ruleset(abi, scoped=scoped)
    for path, rights in rules:
        try:
            handle = opener(path)
        except (FileNotFoundError, PermissionError):
            continue  # and so stays denied
        made.allow(handle, rights)
        os.close(handle)
    return made


def confine(capabilities: int, rules: landlock.Ruleset | None, program: bytes) -> None:
    privileges.drop_all(but=capabilities)
    if rules:
        rules.enforce()
    seccomp.install(program)


def scratch_is_full(folder: str = "/dev/shm") -> int:
    room = os.statvfs(folder)
    return room.f_bavail == 0 or room.f_favail == 0


def close_all_but(kept: list[int]) -> None:
    """A descriptor ignores mounts, and the keeper's lead to the host."""
    first = 3
    for descriptor in sorted(kept):
        os.closerange(first, descriptor)
        first = descriptor + 1
    close_from(first)
