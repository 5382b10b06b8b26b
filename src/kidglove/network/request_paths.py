"""Matching request paths, without knowing how the server will read them.

The proxy forwards the path as RFC 3986 normalises it, but servers go further, each in its own way and order: they
decode again, take a backslash for a slash, drop `;params`, merge slashes. So we work out every path that those steps
can lead to. To be allowed, all of them must match; to be denied, one is enough.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from urllib.parse import quote, unquote

from kidglove.policy.patterns import pieces_match

_MAX_READINGS = 64  # keeps the work linear; an honest path has a handful
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_VISIBLE = "".join(map(chr, range(0x21, 0x7F)))


class RequestPath:
    """A path without its query. Raises ValueError if it is malformed or too ambiguous to judge."""

    def __init__(self, path: str) -> None:
        self.normalised = normalise_path(path)
        self._readings = list(islice(_readings(self.normalised), _MAX_READINGS + 1))
        if len(self._readings) > _MAX_READINGS:
            raise ValueError("the path can be read in too many ways")

    def surely_matches(self, patterns: Sequence[str]) -> bool:
        if not any(glob_matches(_normalise_pattern(pattern), self.normalised) for pattern in patterns):
            return False
        # A pattern that itself holds %2F or ;params must be read in the same ways, or it could never match.
        globs = [glob for pattern in patterns for glob in _pattern_readings(pattern)]
        return all(any(glob_matches(glob, reading) for glob in globs) for reading in self._readings)

    def may_match(self, patterns: Sequence[str]) -> bool:
        """Many servers also ignore case and a trailing slash."""
        normalised = [_normalise_pattern(pattern) for pattern in patterns]
        globs = {_loosely(form) for glob in normalised for form in (glob, _decode(glob))}
        paths = {_loosely(reading) + end for reading in self._readings for end in ("", "/")}
        return any(glob_matches(glob, path) for glob in globs for path in paths)


def normalise_path(path: str) -> str:
    """Apply RFC 3986, section 6.2.2, which keeps the meaning."""
    if not path.startswith("/"):
        raise ValueError("the path does not start with /")
    if not (path.isascii() and path.isprintable()) or any(mark in path for mark in " ?#"):
        raise ValueError("the path holds a character that must be percent-encoded")
    if _STRAY_PERCENT.search(path):
        raise ValueError("the path holds a % that is not followed by two hex digits")
    return _resolve_dots(_ESCAPE.sub(_normalise_escape, path))


def glob_matches(glob: str, text: str) -> bool:
    """`*` matches anything, even a slash."""
    return pieces_match(glob.split("*"), text)


@lru_cache(maxsize=1024)
def _normalise_pattern(pattern: str) -> str:
    return _ESCAPE.sub(_normalise_escape, _STRAY_PERCENT.sub("%25", quote(pattern, safe=_VISIBLE)))


@lru_cache(maxsize=1024)
def _pattern_readings(pattern: str) -> tuple[str, ...]:
    return tuple(islice(_readings(_normalise_pattern(pattern)), _MAX_READINGS))


def _normalise_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if _UNRESERVED.match(character) else escape[0].upper()


def _resolve_dots(path: str) -> str:
    root, *segments = path.split("/")
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments and segments[-1] in (".", ".."):
        kept.append("")
    return "/".join([root, *kept])


def _decode(path: str) -> str:
    return unquote(path, errors="surrogateescape")


def _loosely(path: str) -> str:
    return path.casefold().rstrip("/")


_STEPS: tuple[Callable[[str], str], ...] = (
    _decode,
    _resolve_dots,
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: re.sub(r"//+", "/", path),
    lambda path: re.split(r"[?#\0]", path, maxsplit=1)[0],  # decoded, then parsed again or handed to C
)


def _readings(path: str) -> Iterator[str]:
    seen, waiting = {path}, [path]
    while waiting:
        reading = waiting.pop()
        yield reading
        for step in _STEPS:
            if (further := step(reading)) not in seen:
                seen.add(further)
                waiting.append(further)
