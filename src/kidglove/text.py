"""Reading and showing text that came from a user or a sandbox."""

from __future__ import annotations

from collections.abc import Iterable

_PLAIN_IN_SHELL = frozenset("@%+=:,./-_")

_LONGEST_SHOWN = 200


def decode_file(content: bytes, errors: str = "strict") -> str:
    """The text of a file as an editor saved it: UTF-8, -16 or -32, without its byte order mark, and with LF endings."""
    from json import detect_encoding

    return content.decode(detect_encoding(content), errors).replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Escape what a terminal would act on: control characters, direction marks, undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shell_word(text: str) -> str:
    """Quote text so that it is one inert word when pasted into a shell."""
    if text and all(char.isalnum() or char in _PLAIN_IN_SHELL for char in text):
        return text
    return "'" + printable(text).replace("'", "'\\''") + "'"


# Forgiving the harmless differences in how names are typed, and pointing out the rest.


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
