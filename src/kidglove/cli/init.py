"""`kidglove init`."""

from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli import say
from kidglove.cli.project import chosen_workspace
from kidglove.policy.files import FILE_NAME
from kidglove.policy.template import starter


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove init && kidglove trust"
    parser.add_argument("-C", dest="workspace", metavar="DIR", help="the project (default: the current folder)")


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
