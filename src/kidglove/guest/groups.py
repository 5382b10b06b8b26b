"""Following commands by their process groups, where there is no /proc. A process that leaves its group is lost."""

from __future__ import annotations

import os

_commands: dict[int, int] = {}  # group: command
_leaderless: set[int] = set()


def started(leader: int, command: int) -> None:
    _commands[leader] = command
    _leaderless.discard(leader)


def reaped(pid: int) -> None:
    if pid in _commands:
        _leaderless.add(pid)


def targets(command: int | None = None) -> list[int]:
    """What to signal, in the form that kill(2) takes."""
    # An id is used again only once its group is empty, so a process that has it now is a stranger.
    for group in [group for group in _leaderless if _exists(group) or not _exists(-group)]:
        _leaderless.remove(group)
        del _commands[group]
    groups = [group for group, number in _commands.items() if command in (None, number)]
    # A child that has only just been forked leads no group yet.
    return [-group for group in groups] + [group for group in groups if group not in _leaderless]


def _exists(target: int) -> bool:
    try:
        os.kill(target, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return target > 0  # macOS says this of a group of zombies too.
    return True
