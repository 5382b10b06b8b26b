"""`kidglove import`."""

import sys
from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.host.command_environment import ALLOWED
from kidglove.integrations.importers.conversion import TOOLS, convert
from kidglove.integrations.importers.draft import Site


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove import codex ~/.codex/config.toml"
    parser.add_argument("tool", type=str.lower, choices=TOOLS, help="whose settings these are")
    parser.add_argument("file", metavar="FILE", help="srt's settings, config.toml, a .rules file or settings.json")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    imported = convert(options.tool, options.file, Site(chosen_workspace(options.workspace), ALLOWED))
    sys.stdout.buffer.write(imported.text.encode())  # a policy is UTF-8, whatever the locale
    for note in imported.notes:
        say(note)
    return 0
