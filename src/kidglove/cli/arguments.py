"""The command line's grammar."""

from __future__ import annotations

import argparse

from kidglove import __version__
from kidglove.errors import KidgloveError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_RUN_EXAMPLES = """examples:
  kidglove run -- make test
  kidglove run --git commit -c 'git commit -am "Fix the parser"'
  kidglove run --read ~/datasets --memory 2G --timeout 10m -- python train.py
  kidglove run --allow-host preset:pypi -- pip install requests
  kidglove run --profile claude -- claude
  kidglove run                        an interactive shell

exit status: the command's own; 128+N for signal N; 124 on timeout; 125 if kidglove
fails; 126 if the command cannot be executed; 127 if it is not found."""


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to itself, argparse imports `shutil` to ask for the width, on every run.
        super().__init__(prog, max_help_position=30, width=100)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Formatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise KidgloveError(f"{message} (see `{self.prog} --help`)")


def _run(parser: _Parser) -> None:
    parser.usage = "kidglove run [options] [-c STRING | -- COMMAND...]"
    parser.epilog = _RUN_EXAMPLES
    add = parser.add_argument
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("-c", dest="script", metavar="STRING", help="run this with bash")
    add("-C", dest="workspace", metavar="DIR", help="the workspace (default: the current folder)")
    add("--sandbox", metavar="MODE", help="read-only, workspace-write (default) or danger-full-access")
    add("--ask-for-approval", metavar="WHEN", help="never (default); this version has no other")
    add("--policy", metavar="FILE", help="use this instead of the project's kidglove.toml")
    add("--backend", metavar="NAME", help="native (default), or the weaker landlock")
    add("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_argument_group("access").add_argument
    add("--read", action="append", metavar="PATH", help="also let it read this")
    add("--write", action="append", metavar="PATH", help="also let it write this")
    add("--hide", action="append", metavar="PATH", help="make this path or pattern unreadable")
    add("--git", metavar="MODE", help="read-only (default), or commit")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass or set a variable")
    add = parser.add_argument_group("network").add_argument
    add("--allow-host", action="append", metavar="HOST[:PORT]", help="also *.DOMAIN, a CIDR block or preset:NAME")
    add("--publish", action="append", metavar="[HOST_PORT:]PORT", help="let the host reach a server inside")
    add("--setup", action="append", metavar="CMD", help="run this first, with the hosts of network.setup open")
    add("--profile", action="append", metavar="NAME", help="what a coding agent needs: claude or codex")
    add = parser.add_argument_group("limits").add_argument
    add("--memory", metavar="SIZE", help="such as 512M (default: half of the machine's)")
    add("--cpus", metavar="N", help="such as 1.5 (default: all)")
    add("--pids", metavar="N", help="processes and threads (default: 4096)")
    add("--disk", metavar="SIZE", help="growth of what it can write (default: 16G)")
    add("--timeout", metavar="TIME", help="such as 30s or 10m (default: none)")


def _init(parser: _Parser) -> None:
    parser.add_argument("-C", dest="workspace", metavar="DIR", help="the project (default: the current folder)")


def _trust(parser: _Parser) -> None:
    _init(parser)
    parser.add_argument("--revoke", action="store_true", help="stop trusting it")


def _no_options(parser: _Parser) -> None:
    pass


_COMMANDS: dict[str, tuple[Callable[[_Parser], None], str]] = {
    "run": (_run, "run a command in a sandbox"),
    "init": (_init, "write a commented kidglove.toml for this project"),
    "trust": (_trust, "let this project's kidglove.toml widen the sandbox"),
    "doctor": (_no_options, "try each back end, and say what enforces what"),
    "gc": (_no_options, "remove what killed sandboxes left behind"),
}


def dispatch(argv: list[str]) -> int:
    if argv and argv[0] in _COMMANDS:
        name = argv[0]
        parser = _Parser(prog=f"kidglove {name}", description=_COMMANDS[name][1].capitalize() + ".")
        _COMMANDS[name][0](parser)
        command: Callable[[argparse.Namespace], int] = __import__(f"kidglove.cli.{name}", fromlist=["main"]).main
        return command(parser.parse_args(argv[1:]))
    parser = _Parser(prog="kidglove", description="A sandbox for what AI agents run.")
    parser.add_argument("--version", action="version", version=f"kidglove {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", title="commands")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv)
    raise KidgloveError("name a command, as in `kidglove run -- make test` (see `kidglove --help`)")
