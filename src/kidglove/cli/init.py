"""`kidglove init`."""

from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.policy.discovery import FILE_NAME
from kidglove.policy.starter_file import starter


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove init && kidglove trust"
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    folder = chosen_workspace(options.workspace)
    path, text = f"{folder}/{FILE_NAME}", starter(folder)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise KidgloveError(f"{path} exists already: edit it, or remove it to start again") from None
    say(f"wrote {path}")
    return 0
