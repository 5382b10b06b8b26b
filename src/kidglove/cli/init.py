"""`kidglove init`."""

import os
import shutil
from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.personal import profile
from kidglove.policy.discovery import FILE_NAME
from kidglove.policy.starter_file import starter
from kidglove.policy.trust import trust


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove init"
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    folder = chosen_workspace(options.workspace)
    agent = _agent_of(folder)
    path, text = f"{folder}/{FILE_NAME}", starter(folder, agent)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise KidgloveError(f"{path} exists already: edit it, or remove it to start again") from None
    say(f"wrote {path}")
    for line in trust(path) if agent else ():  # None of it is the project's own text.
        say(f"  {line}")
    if agent:
        say(f"start it with `kidglove run -- {agent}`")
    return 0


def _agent_of(folder: str) -> str | None:
    """Of those that the project has files for, one that is installed comes first."""
    profiles = (profile.named(name) for name in profile.names())
    used = [each for each in profiles if any(os.path.exists(f"{folder}/{name}") for name in each.markers)]
    used.sort(key=lambda each: not shutil.which(each.program))
    return used[0].name if used else None
