"""`kidglove trust`."""

from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.policy.trust import find_project_file, revoke, trust


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "examples:\n  kidglove trust\n  kidglove trust --revoke -C ~/project"
    add_workspace_flag(parser)
    parser.add_argument("--revoke", action="store_true", help="stop trusting it")


def main(options: Namespace) -> int:
    folder = chosen_workspace(options.workspace)
    path = find_project_file(folder)
    if path is None:
        raise KidgloveError(f"there is no kidglove.toml for {folder}: `kidglove init` writes one")
    if options.revoke:
        say(f"no longer trusting {path}" if revoke(path) else f"{path} was not trusted")
    elif widenings := trust(path):
        say("\n  ".join([f"trusting {path} until it changes. It widens the sandbox:", *widenings]))
    else:
        say(f"trusting {path} until it changes. It widens nothing")
    return 0
