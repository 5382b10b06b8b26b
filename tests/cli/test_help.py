import argparse
import os
import sys

import pytest
from support import on_host

from kidglove.cli.arguments import COMMANDS, parser_of


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_explains_itself(command):
    assert COMMANDS[command][1:] in " ".join(parser_of(command)[0].format_help().split())
    assert argparse.SUPPRESS not in parser_of(command)[0].format_help()


def with_its_actions(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from action.choices.values()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_that_lists_options_shows_an_example(command):
    for parser in with_its_actions(parser_of(command)[0]):
        if any(action.option_strings and action.dest != "help" for action in parser._actions):
            assert parser.prog in (parser.epilog or "").partition("example")[2], parser.prog


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("doc", ["doctor"]),
        ("run --backend g", ["gvisor"]),
        ("run --git c", ["commit"]),
        ("run --profile co", ["codex"]),
        ("run --allow", ["--allow-host"]),
        ("image pu", ["pull"]),
        ("run -- --allow", []),
        ("run --read ''", []),
    ],
)
def test_bash_completes(typed, offered, tmp_path):
    script = f"""PATH={os.path.dirname(sys.executable)}:$PATH; eval "$(kidglove completion bash)"
    COMP_WORDS=(kidglove {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _kidglove; echo "${{COMPREPLY[@]}}" """
    assert on_host(script, tmp_path).split() == offered
