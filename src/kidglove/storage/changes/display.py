"""A change as a person reads it. Nothing from a sandbox reaches the terminal unescaped."""

from __future__ import annotations

from collections.abc import Iterator

from kidglove.storage.changes.patches import Section
from kidglove.text import printable

_BOLD = "1"
_BY_FIRST_CHARACTER = {"+": "32", "-": "31", "@": "36"}
_WIDEST_NAME = 60


def patch_lines(sections: list[Section], *, colour: bool) -> Iterator[str]:
    for path, part, summary in sections:
        yield _painted(printable(f"{path}: {summary}"), _BOLD if colour else None)
        is_body = False
        for line in part.decode(errors="surrogateescape").split("\n")[:-1]:
            is_body = line.startswith("@@") or (is_body and not line.startswith("diff --git"))
            if is_body:
                shown = "\t".join(map(printable, line.split("\t")))
                yield _painted(shown, _BY_FIRST_CHARACTER.get(line[0]) if colour else None)


def stat_lines(sections: list[Section]) -> Iterator[str]:
    names = [printable(path) for path, _, _ in sections]
    width = min(max(map(len, names), default=0), _WIDEST_NAME)
    for name, (_, _, summary) in zip(names, sections, strict=True):
        yield f"{name:<{width}} | {summary}"


def _painted(text: str, code: str | None) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if code else text
