"""Whether a sed or awk program only prints. Each check accepts what it recognises, and nothing else."""

from __future__ import annotations

import re

_MAX_LENGTH = 20_000
_BRACKETS = r"\[\^?+\]?+(?>(?:\[:\w+:\]|[^\]\[\n]|\[(?![:.=]))*)\]"
_ADDRESS = rf"(?:[0-9]++(?:~[0-9]++)?|[+~][0-9]++|\$|/(?>(?:\\.|{_BRACKETS}|[^/\\\[\n])*)/[IM]*+)"
_SED_COMMAND = re.compile(
    rf"""[\s;]*+(?:{_ADDRESS}(?:\ *,\ *{_ADDRESS})?)?[ !]*+
    (?: \{{
      | [aic](?:\\\n)?[^\\\n]*+(?=\n|\Z)
      | (?: [}}=dDgGhHnNpPxzF] | [lqQ]\ *[0-9]*+ | [:btT]\ *\w*+(?=[;\n]|\Z)
          | s([/|,#@:!%~_+=])(?>(?:\\.|{_BRACKETS}|(?!\1)[^\\\[\n])*)\1(?>(?:\\.|(?!\1)[^\\\n])*)\1[gpiImM0-9]*+
          | y/(?>(?:\\.|[^/\\\n])*)/(?>(?:\\.|[^/\\\n])*)/
        )\ *+(?=[;\n}}]|\Z)
    )""",
    re.X | re.A,
)
# A slash starts a regular expression for certain only after one of these characters.
_AWK_LITERAL = re.compile(
    r"""(?P<text>"(?>(?:[^"\\\n]|\\.)*)"|"""
    r"""(?:\A|(?<=[~(,!{;&|]))\ *+/(?>(?:\\.|\[[^\]\[/\\\n]++\]|[^/\\\[\n])+)/)|["/\#]"""
)


def sed_only_prints(program: str) -> bool:
    program = program.rstrip("; \n")
    at = 0
    while at < len(program) <= _MAX_LENGTH:
        found = _SED_COMMAND.match(program, at)
        if not found:
            return False
        at = found.end()
    return len(program) <= _MAX_LENGTH


def awk_only_prints(program: str) -> bool:
    if len(program) > _MAX_LENGTH or "\\\n" in program or "/inet" in program:
        return False
    # Strings and regular expressions are taken out for as long as it is certain where they are.
    code, at = "", 0
    while (found := _AWK_LITERAL.search(program, at)) and found["text"]:
        code += program[at : found.start()] + '""'
        at = found.end()
    certain = code + program[at : found.start() if found else None]
    unsure = program[found.start() :] if found else ""
    code = certain + unsure
    # gawk reads from a socket if a file has the right name, which getline and ARGV can compute.
    if any(word in code for word in ("system", "@", "getline", "ARGV", "SYMTAB")) or "|" in code.replace("||", ""):
        return False
    if ">" in unsure and "print" in code[: code.rindex(">")]:
        return False
    return not any(">" in statement.partition("print")[2] for statement in certain.replace("}", ";").split(";"))
