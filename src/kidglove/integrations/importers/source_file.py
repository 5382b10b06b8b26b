"""From a file to tables whose unread keys can be listed. No message here shows a value: it may be a secret."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Set

from kidglove.policy.discovery import read_bounded
from kidglove.policy.toml import text_of
from kidglove.policy.values import MAX_ENTRIES, kind_of, string
from kidglove.text import excerpt, fold

MAX_DEPTH = 64
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

_NAME = r"(?:key|token|secret|passw(?:or)?d|passphrase|pass|pwd|authorization|cookie|credentials?|signature)"
_VALUE = r"""["']?[^\s*$"'-]"""
_SECRET = re.compile(
    "|".join(
        (
            rf"""{_NAME}["']?(?:=|: ?){_VALUE}""",
            rf"(?<!\S)--?[\w-]{{0,30}}{_NAME} {_VALUE}",
            rf"(?:bearer|_authtoken|_access_key) {_VALUE}",
            r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-",
            r"://[^/\s@]{1,500}@",
            r"(?<!\S)(?:-u|--user)[ =]?[^\s:]{1,200}:[^\s*]",
            rf"\b(?:mysql\w{{0,9}}|mariadb|sshpass|login|redis-cli)\b.{{0,200}} (?-i:-[pa]) ?{_VALUE}",
            r"\b(?-i:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ|hf_)[\w-]{12}",
        )
    ),
    re.IGNORECASE,
)
_WORD = re.compile(r"""[^\s=:,'"]+""")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{20,}")


def read_file(path: str) -> bytes:
    try:
        return read_bounded(path, regular_only=False)
    except ValueError as problem:
        raise ValueError(f"cannot read it: {problem}") from None


def parse_json(content: bytes) -> object:
    text = text_of(content)
    if not text.strip():
        raise ValueError("it is empty: the least that it can hold is {}")
    if text.lstrip().startswith("```"):
        raise ValueError("not valid JSON: remove the ``` lines")
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates, parse_int=float)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as problem:
        raise ValueError(
            f"not valid JSON at line {problem.lineno}, column {problem.colno}: {problem.msg}. JSON takes straight"
            " double quotes and plain spaces, and no comments or trailing commas"
        ) from None


def top_table(document: object) -> Table:
    level = [document]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in nested for item in items]
    if level:
        raise ValueError(_TOO_DEEP)
    return Table(document, "")


class Table:
    """Each key that is looked up counts as read. Null stands for an absent key."""

    def __init__(self, content: object, place: str) -> None:
        if not isinstance(content, dict | None):
            raise ValueError(f"{place or 'the top level'}: expected a table of keys, not {kind_of(content)}")
        self._place = place
        self._content: dict[str, object] = content or {}
        self._unread = dict.fromkeys(self._content)
        self._children: list[Table] = []
        self._spellings: dict[str, list[str]] = {}
        for key in self._content:
            self._spellings.setdefault(_plain(key), []).append(key)

    def __bool__(self) -> bool:
        return bool(self._content)

    def at(self, key: str) -> str:
        return f"{self._place}.{shown(key)}" if self._place else shown(key)

    def get(self, key: str) -> object:
        written = self._spellings.get(_plain(key), [])
        if len(written) > 1:
            raise ValueError(f"{self.at(key)} is given twice, in different spellings: keep one")
        if not written:
            return None
        self._unread.pop(written[0], None)
        return self._content[written[0]]

    def items(self) -> list[tuple[str, object]]:
        """For a table whose keys are the user's own names, in which letter case counts."""
        self._unread.clear()
        return list(self._content.items())

    def table(self, key: str) -> Table:
        return self.child(self.get(key), self.at(key))

    def child(self, content: object, place: str) -> Table:
        self._children.append(Table(content, place))
        return self._children[-1]

    def tables(self, key: str) -> list[Table]:
        return [self.child(entry, place) for place, entry in self._entries(key)]

    def strings(self, key: str) -> list[tuple[str, str]]:
        """Return each entry after its place, by which messages name it."""
        return [(place, checked_text(entry, place)) for place, entry in self._entries(key)]

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return None if value is None else checked_text(value, self.at(key))

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        if isinstance(value, bool | None):
            return value
        return one_of(value, ("true", "false"), self.at(key)) == "true"

    def choice(self, key: str, *options: str) -> str | None:
        value = self.get(key)
        return None if value is None else one_of(value, options, self.at(key))

    def unread(self) -> Iterator[str]:
        yield from map(self.at, self._unread)
        for child in self._children:
            yield from child.unread()

    def _entries(self, key: str) -> list[tuple[str, object]]:
        value, place = self.get(key), self.at(key)
        entries = [] if value is None else value if isinstance(value, list) else [value]
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"{place} has {len(entries):,} entries, and the most allowed is {MAX_ENTRIES:,}")
        return [(f"{place}[{number}]", entry) for number, entry in enumerate(entries)]


def one_of(value: object, options: tuple[str, ...], place: str) -> str:
    for option in options:
        if isinstance(value, str) and _plain(value) == _plain(option):
            return option
    raise ValueError(f"{place}: expected {', '.join(options[:-1])} or {options[-1]}")


def checked_text(value: object, place: str) -> str:
    try:
        text = string(value)
        text.encode()
    except UnicodeError:
        raise ValueError(f"{place}: it holds half of a surrogate pair, which is not text") from None
    except ValueError as problem:
        raise ValueError(f"{place}: {problem}") from None
    return text


def _plain(name: str) -> str:
    return fold(name).replace("-", "").replace(" ", "")


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {shown(key)} is given twice in one object: keep one")
        table[key] = value
    return table


# Spotting a secret in text that would be copied. An agent saves approved commands whole, tokens included.


def names_secret(variable: str) -> bool:
    return re.search(_NAME, variable, re.IGNORECASE) is not None


def secret_start(text: str, known: Set[str] = frozenset()) -> int | None:
    """Return a position in the word with which the first secret begins."""
    starts = [run.start() for run in _LONG_RUN.finditer(text) if not run[0].isalpha()]
    starts += [word.start() for word in _WORD.finditer(text) if len(word[0]) > 5 and word[0] in known]
    if found := _SECRET.search(text):
        starts.append(found.end() - 1)
    return min(starts, default=None)


def shown(name: str) -> str:
    """A key's name, for a message. What follows `=` or `:` in a mistyped key is its value."""
    name = re.sub(r"(?s)(?<=.[=:]).+", "...", name[:300])
    return excerpt(name) if secret_start(name) is None else "(a name that looks like a secret)"
