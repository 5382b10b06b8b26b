"""Builtins that evaluate an argument, or change what later text means."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from kidglove.approval.matching import Options
from kidglove.approval.shell import variables
from kidglove.approval.shell.expansions import NAME
from kidglove.approval.shell.parser import parse, parse_arithmetic
from kidglove.approval.shell.script import GAP, Number, Script, Several, Variable, could_be, could_be_flag
from kidglove.approval.shell.simple_commands import DECLARERS, ArrayAssignment, Assignment

_VARIABLE = re.compile(rf"({NAME})(?:\[(?:[0-9]+|[@*])\])?")
_PRINTF = Options("v:")
# For each: its options, those that name a variable, and which of its operands do.
_SETTERS = {
    "read": (Options("ersa:d:i:n:N:p:t:u:"), "a", slice(None)),
    "mapfile": (Options("td:n:O:s:u:"), "", slice(None)),
    "readarray": (Options("td:n:O:s:u:"), "", slice(None)),
    "getopts": (Options(), "", slice(1, 2)),
}


def _set(builtin: str, targets: Iterable[str], script: Script, value: str = GAP) -> None:
    for target in targets:
        if found := _VARIABLE.fullmatch(target):
            variables.assign(script, found[1], value)
        else:
            script.opaque.append(f"`{builtin}` evaluates a subscript in the name of a variable")


def _setter(words: list[str], script: Script) -> None:
    options, naming, operands = _SETTERS[words[0]]
    parsed = options.read(words)
    if not parsed.clear:
        script.opaque.append(f"some options of `{words[0]}` run commands")
    _set(words[0], [*parsed.values(naming), *parsed.operands[operands]], script)
    script.arrays.update(parsed.values("a") if words[0] == "read" else parsed.operands)


def _printf(words: list[str], script: Script) -> None:
    parsed = _PRINTF.read(words)
    _set("printf -v", parsed.values("v"), script)
    if not parsed.clear and any(GAP in word or "[" in word for word in words[1:]):
        lone = len(words) == 2 and not isinstance(words[1], Several)
        if not lone:
            script.doubts.append("the format of `printf` can turn out to be `-v`, which evaluates a subscript")


def _wait(words: list[str], script: Script) -> None:
    _set("wait -p", Options("fnp:").read(words).values("p"), script, Number(GAP))


def _unset(words: list[str], script: Script) -> None:
    _set("unset", Options("fvn").read(words).operands, script, "")


def _declare(words: list[str], script: Script) -> None:
    builtin = words[0]
    flags = "".join(word[1:] for word in words[1:] if word.startswith(("-", "+")))
    if GAP in flags or (builtin != "export" and ("i" in flags or "n" in flags)):
        script.opaque.append(f"`{builtin} -i` and `{builtin} -n` make bash evaluate later values")
    for word in words[1:]:
        name, equals, value = word.partition("=")
        if word.startswith(("-", "+")) or "f" in flags.lower():
            continue
        if not isinstance(word, Assignment) and not word.isidentifier():
            _set(builtin, [name.removesuffix("+")], script, value if equals else "")
        # For an array, a value that looks like `(...)` is read again as shell text.
        if isinstance(word, ArrayAssignment):
            continue
        if value.startswith("(") or (value.startswith(GAP) and ("a" in flags.lower() or name in script.arrays)):
            script.opaque.append(f"`{builtin}` can read a value as the text of an array")
        if "a" in flags.lower():
            script.arrays.add(name)


def _let(words: list[str], script: Script) -> None:
    for word in words[1:]:
        parse_arithmetic(word, script)


def _test(words: list[str], script: Script) -> None:
    for word, following in pairwise(words[1:]):
        if word == "-v" and not _VARIABLE.fullmatch(following):
            script.opaque.append("`-v` evaluates a subscript in its operand")
        elif GAP in word and could_be(word, "-v") and (GAP in following or "[" in following):
            script.doubts.append("a word of the test can turn out to be `-v`, which evaluates a subscript")
    for word in words:
        if isinstance(word, Variable):
            script.tested.add(word.name)
        elif isinstance(word, Several) and could_be(word, "-v"):
            script.doubts.append("an unquoted word in a test can turn out to be `-v`, which evaluates a subscript")


def _alias(words: list[str], script: Script) -> None:
    for word in words[1:]:
        if "=" in word or GAP in word:
            script.opaque.append("an alias changes how later text is read")
            parse(word.partition("=")[2].replace(GAP, "${_}"), script)


def _shell_options(words: list[str], script: Script) -> None:
    for word in words[1:]:
        if word == "--" and words[0] == "set":
            return
        letters = word[1:] if word.startswith("-") else ""
        if word in ("history", "histexpand", "keyword", "posix") or word.startswith(("compat", "interactive")):
            script.opaque.append(f"the option {word} changes how later text is read")
        elif "H" in letters or "k" in letters:
            script.opaque.append("`set -H` and `set -k` change how later text is read")
        elif GAP in word and could_be_flag(word):
            script.doubts.append(f"the options of `{words[0]}` are only known at run time")


def _with_options(letters: str) -> Callable[[list[str], Script], None]:
    def check(words: list[str], script: Script) -> None:
        if any(could_be_flag(word) and any(char in word for char in letters + GAP) for word in words[1:]):
            script.opaque.append(f"with these options `{words[0]}` runs commands or redefines them")

    return check


def _always(words: list[str], script: Script) -> None:
    script.opaque.append(f"`{words[0]}` runs commands or redefines them")


CHECKS: dict[str, Callable[[list[str], Script], None]] = {
    **dict.fromkeys(_SETTERS, _setter),
    **dict.fromkeys(DECLARERS, _declare),
    **dict.fromkeys(("test", "["), _test),
    **dict.fromkeys(("set", "shopt"), _shell_options),
    **dict.fromkeys(("fc", "enable", "bind", "complete"), _always),
    "printf": _printf,
    "wait": _wait,
    "unset": _unset,
    "let": _let,
    "alias": _alias,
    "hash": _with_options("p"),
    "jobs": _with_options("x"),
    "compgen": _with_options("CFWV"),
}
