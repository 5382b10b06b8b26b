"""Forgiving the harmless differences in how names are typed, and pointing out the rest."""

from __future__ import annotations

from collections.abc import Iterable

from kidglove.text import printable

_LONGEST_SHOWN = 200


def fold(name: str) -> str:
    """Letter case, outer spaces, and `_` for `-` never tell two keys or choices apart."""
    return name.strip().lower().replace("_", "-")


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    import difflib

    by_folded = {fold(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(fold(name)[:_LONGEST_SHOWN], by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def excerpt(text: str) -> str:
    """Make text from a policy safe and short enough for a message."""
    return printable(text[:_LONGEST_SHOWN]) + ("..." if len(text) > _LONGEST_SHOWN else "")
