"""Which folder a command is about."""

from __future__ import annotations

import os

from kidglove.errors import KidgloveError
from kidglove.host import shares, system
from kidglove.policy.paths import is_within, real_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser


def add_workspace_flag(parser: ArgumentParser) -> None:
    parser.add_argument("-C", dest="workspace", metavar="DIR", help="the workspace (default: the current folder)")


def chosen_workspace(given: str | None) -> str:
    if given is not None:
        return shares.real_workspace(given)
    try:
        here = os.getcwd()
    except OSError:
        raise KidgloveError("the current folder no longer exists: change to another, or name one with -C") from None
    if is_within(os.path.realpath(real_home()), here):
        holds = "everything" if here == "/" else "your whole home"
    elif system.holds_system_folder(here):
        holds = "system files"
    else:
        return here
    raise KidgloveError(
        f"{here} holds {holds}, so it is not taken as the workspace. Change to a project, or name a folder with -C"
    )
