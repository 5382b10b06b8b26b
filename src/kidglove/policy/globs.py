"""Wildcard matching in time proportional to glob length times path length, whatever the glob.

Globs come from files that nobody has vetted, so they are never turned into regular expressions.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


def has_wildcards(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def glob_matches(glob: str, path: str, ignore_case: bool = False) -> bool:
    """Match a whole path. `**` stands for any number of components; nothing else crosses a slash."""
    if ignore_case:
        glob, path = glob.lower(), path.lower()
    return _sequence_matches(components(glob), components(path), "**", name_matches)


def name_matches(glob: str, name: str) -> bool:
    """Match one component. A glob also matches its own text, since `[id]` is a common folder name."""
    if glob == name:
        return True
    if "?" in glob or "[" in glob:
        return _sequence_matches(_tokens(glob), name, "*", _character_matches)
    return "*" in glob and _stars_match(glob, name)


def components(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _stars_match(glob: str, name: str) -> bool:
    """The usual case, left to string methods because it runs for every file in a workspace."""
    first, *middle, last = glob.split("*")
    position, end = len(first), len(name) - len(last)
    if position > end or not name.startswith(first) or not name.endswith(last):
        return False
    for piece in middle:
        position = name.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


def _sequence_matches(
    tokens: Sequence[str], items: Sequence[str], star: str, matches: Callable[[str, str], bool]
) -> bool:
    """On a mismatch only the latest star takes one more item: it can absorb all that an earlier one could."""
    token = item = 0
    retry: tuple[int, int] | None = None
    while item < len(items):
        if token < len(tokens) and tokens[token] == star:
            token += 1
            retry = (token, item + 1)
        elif token < len(tokens) and matches(tokens[token], items[item]):
            token += 1
            item += 1
        elif retry:
            token, item = retry
            retry = (token, item + 1)
        else:
            return False
    return all(rest == star for rest in tokens[token:])


def _tokens(glob: str) -> list[str]:
    """Split into single characters and whole `[...]` classes. An unclosed bracket is a plain character."""
    tokens = []
    start = 0
    while start < len(glob):
        end = start
        if glob[start] == "[":
            first_member = start + (2 if glob.startswith(("!", "^"), start + 1) else 1)
            end = max(start, glob.find("]", first_member + 1))
        tokens.append(glob[start : end + 1])
        start = end + 1
    return tokens


def _character_matches(token: str, character: str) -> bool:
    if len(token) == 1:
        return token in ("?", character)
    if token[1] in "!^":
        return not _is_member(character, token[2:-1])
    return _is_member(character, token[1:-1])


def _is_member(character: str, members: str) -> bool:
    index = 0
    while index < len(members):
        last = index + 2 if index + 2 < len(members) and members[index + 1] == "-" else index
        if members[index] <= character <= members[last]:
            return True
        index = last + 1
    return False
