"""Writing rules for [commands]."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from kidglove.errors import PolicyError
from kidglove.integrations.importers.draft import ALLOW, Draft
from kidglove.integrations.importers.secrets import secret_start
from kidglove.policy.model import Policy

ANY = "\0"  # the wildcard, within a word: no source's text can hold a NUL
_MAX_WORDS = 200


def add(draft: Draft, place: str, decision: str, words: Sequence[str]) -> None:
    """A rule that cannot be copied whole is left out if it allows, and otherwise cut short, to match more."""
    if len(words) > _MAX_WORDS:
        raise ValueError(f"{place}: a rule can have at most {_MAX_WORDS} words")
    text = " ".join(words).replace(ANY, "*")
    start = secret_start(text, draft.secrets)
    if start is None and _is_valid(rule := _written(words)):
        draft.commands[decision].append(rule)
        return
    why = "kidglove's rules cannot express it" if start is None else "it seems to hold a secret"
    if decision == ALLOW:
        draft.note(place, f"left out: {why}")
        return
    kept = [word for count, word in enumerate(words, 1) if start is None or len(" ".join(words[:count])) <= start]
    while not _is_valid(rule := _written([*kept, ANY])) and kept:
        kept.pop()
    draft.commands[decision].append(rule)
    draft.note(place, f"cut short, so that it matches more: {why}")


def ask_in_place_of_hook(draft: Draft, place: str) -> None:
    draft.commands["ask"].append("*")
    draft.note(place, 'a hook may refuse any command, and is not run: ask = ["*"] puts a person in its place')


def _written(words: Sequence[str]) -> str:
    rule = " ".join(
        "*".join(shlex.quote(part) if part else "" for part in re.split(f"{ANY}+", word)) or "''" for word in words
    )
    return f"{rule[:-1]}''*" if rule.endswith(":*") else rule  # a final :* would be read as a space and *


def _is_valid(rule: str) -> bool:
    try:
        Policy(commands={"deny": [rule]})
    except PolicyError:
        return False
    return True
