"""`kidglove completion`. The shell asks again at each Tab, so the answers come from the real grammar."""

from __future__ import annotations

import argparse
import sys

from kidglove.backends.registry import LISTED
from kidglove.personal import profile
from kidglove.policy.layering import APPROVALS, GIT_MODES, MODES

_BASH = """_kidglove() {
    local IFS=$'\\n'
    COMPREPLY=($(printf '%s\\n' "${COMP_WORDS[@]:1:COMP_CWORD}" | kidglove completion --answer 2>/dev/null))
}
complete -o default -F _kidglove kidglove"""
_SCRIPTS = {
    "bash": _BASH,
    "zsh": """_kidglove() {
    local -a found=(${(f)"$(print -rl -- "${(@)words[2,CURRENT]}" | kidglove completion --answer 2>/dev/null)"})
    (( $#found )) && compadd -a found || _files
}
compdef _kidglove kidglove""",
    "fish": """complete -c kidglove -a '(set -l word (commandline -ct)
    string join -- \\n (commandline -opc)[2..] "$word" | kidglove completion --answer 2>/dev/null)'""",
}
_VALUES = {
    "--sandbox": MODES,
    "--ask-for-approval": APPROVALS,
    "--backend": tuple(name for name in LISTED if ":" not in name),  # bash splits a word at a colon
    "--git": GIT_MODES,
    "--profile": tuple(profile.names()),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'example, for ~/.bashrc:\n  eval "$(kidglove completion bash)"'
    parser.add_argument("shell", nargs="?", choices=list(_SCRIPTS), default="bash")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)  # The words so far are on stdin.


def main(options: argparse.Namespace) -> int:
    if not options.answer:
        print(_SCRIPTS[options.shell])
    else:
        *before, typed = sys.stdin.read().splitlines() or [""]
        print("".join(f"{word}\n" for word in _candidates(options, before, typed) if word.startswith(typed)), end="")
    return 0


def _candidates(grammar: argparse.Namespace, before: list[str], typed: str) -> list[str]:
    """None leaves it to the shell, which offers files."""
    if not before:
        return [*grammar.commands, "--help", "--version"]
    if before[0] not in grammar.commands or "--" in before:
        return []
    parser = grammar.parser_of(before[0])[0]
    for word in before[1:]:
        parser = _actions(parser).get(word, parser)
    flags = {flag: each for each in parser._actions for flag in each.option_strings if each.help != argparse.SUPPRESS}
    if before[-1] in flags and flags[before[-1]].nargs != 0:
        return list(_VALUES.get(before[-1]) or flags[before[-1]].choices or ())
    return list(flags) if typed.startswith("-") else list(_actions(parser))


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next((each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction)), {})
