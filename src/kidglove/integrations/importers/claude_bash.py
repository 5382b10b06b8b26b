"""Claude Code's Bash(...) rules. They match a command's text, and ours match the words of one simple command."""

from __future__ import annotations

import re
import shlex

from kidglove.integrations.importers import commands
from kidglove.integrations.importers.commands import ANY
from kidglove.integrations.importers.draft import ALLOW, Draft

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SEPARATOR = re.compile(r"(?<![<>])[;|&\n](?!>)")
_NOT_A_WORD = re.compile(r"""\d{0,9}[<>]|(?<!\S)#|[&(){}`$'"\\]""")
_ASSIGNMENT = re.compile(r"[\w\0]+=")
_KEYWORDS = frozenset(("if", "then", "elif", "else", "while", "until", "do", "!", "time"))
_NOT_COMMANDS = frozenset(("for", "case", "select", "function", "done", "fi", "esac", "[["))
# Claude Code approves these, and `find` with an action, by an exact rule only.
_NEED_EXACT_RULES = frozenset(("watch", "setsid", "ionice", "flock", "find"))


def add(draft: Draft, place: str, decision: str, specifier: str) -> None:
    spaced = re.sub(r"[^\S\n\t ]", " ", specifier)
    if spaced != specifier:  # as pasted from a web page: such a rule matches nothing that its author meant
        what = "left out" if decision == ALLOW else "also read with plain spaces"
        draft.note(place, f"{what}: it holds no-break or other unusual spaces")
        if decision == ALLOW:
            return
        add(draft, place, decision, spaced)
    text = re.sub(r":\*$", " *", specifier).replace("*", ANY).strip()
    # The same text with what is quoted blanked out, so that positions in one hold in the other.
    bare = _QUOTED.sub(lambda found: ("$" if _expands(found[0]) else "_") * len(found[0]), text)
    is_simple = not (_SEPARATOR.search(bare) or _NOT_A_WORD.search(bare))
    words = shlex.split(text) if is_simple else []
    if words and not _ASSIGNMENT.match(words[0]) and words[0] not in _KEYWORDS | _NOT_COMMANDS:
        if decision == ALLOW and (reason := _wider_here(words, bare)):
            draft.note(place, f"left out: {reason}")
        else:
            commands.add(draft, place, decision, words)
    elif decision == ALLOW:
        draft.note(place, "left out: a rule is one simple command, without operators, expansions or assignments")
    else:
        commands.add(draft, place, decision, _necessary_command(text, bare))
        draft.note(place, "matches more than the source: a rule is one simple command, of plain words")


def _expands(quoted: str) -> bool:
    return quoted.startswith('"') and ("$" in quoted or "`" in quoted)


def _wider_here(words: list[str], bare: str) -> str | None:
    wildcards = "".join(words).count(ANY)
    if wildcards != bare.count(ANY):
        return "its * is in quotes, and kidglove's wildcard would reach beyond them"
    if wildcards and words[0].rstrip(ANY) in _NEED_EXACT_RULES:
        return "with a wildcard it would allow forms that Claude Code asks about"
    return None


def _necessary_command(text: str, bare: str) -> list[str]:
    """Return a prefix of a command that every line which the rule matches must run."""
    start = 0
    for part in _SEPARATOR.split(bare):
        stop = _NOT_A_WORD.search(part)
        # A word that runs into the stop is incomplete, unless the stop is a redirection.
        length = len(part) if not stop else stop.start() if stop[0][-1] in "<>" else part.rfind(" ", 0, stop.end()) + 1
        words = shlex.split(text[start : start + length])
        while words and (_ASSIGNMENT.match(words[0]) or words[0] in _KEYWORDS):
            words.pop(0)
        while words and words[-1] == ANY:
            words.pop()
        if words and words[0] not in _NOT_COMMANDS:
            return [*words, ANY]
        if stop:  # what follows may be a heredoc's text, or in a quote that is never closed
            break
        start += len(part) + 1
    return [ANY]
