"""Merging two sets of edits to one text, line by line. Pure."""

from __future__ import annotations

import difflib

_MOST_LINES = 20_000  # that differ. Matching is quadratic at worst.

Edit = tuple[int, int, list[bytes]]  # the base's lines from one number up to another, and what takes their place


def merge(base: bytes, one: bytes, other: bytes) -> bytes | None:
    """None if the edits overlap or touch, as in git, or if it is not text."""
    if one in (base, other) or other == base:
        return other if one == base else one
    if any(b"\0" in each for each in (base, one, other)):
        return None
    lines = base.splitlines(keepends=True)
    ours, theirs = (_edits(lines, each.splitlines(keepends=True)) for each in (one, other))
    merged, reached = [], -1
    for start, end, replacement in sorted(ours + [edit for edit in theirs if edit not in ours]):
        if start <= reached:
            return None
        merged += lines[max(reached, 0) : start] + replacement
        reached = end
    return b"".join(merged + lines[reached:])


def _edits(old: list[bytes], new: list[bytes]) -> list[Edit]:
    start = common_start(old, new)
    end = common_start(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MOST_LINES:
        return [(start, start + len(old), new)]
    found = difflib.SequenceMatcher(None, old, new, autojunk=len(old) > 2000).get_opcodes()
    return [(start + a, start + b, new[c:d]) for tag, a, b, c, d in found if tag != "equal"]


def common_start(old: list[bytes], new: list[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(old), len(new)))
