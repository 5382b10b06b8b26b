"""Spotting a secret in text that would be copied. An agent saves approved commands whole, tokens included."""

import re
from collections.abc import Set

from kidglove.policy.spelling import excerpt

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
