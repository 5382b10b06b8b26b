"""Showing part of a file, and replacing part of one. Pure."""

from __future__ import annotations

import codecs
import re

from kidglove.errors import KidgloveError

MOST_LINES = 2000
LONGEST_LINE = 2000
MOST_SHOWN = 60_000  # characters

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    *((codecs.BOM_UTF32_LE, "utf-32-le"), (codecs.BOM_UTF32_BE, "utf-32-be")),
    *((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")),
)
_MOST_PLACES_NAMED = 5


class Unfit(KidgloveError):
    """A call that cannot be carried out. The message is for the model."""


def excerpt(content: bytes, first: int, count: int) -> str:
    """Numbered lines, and how to go on if some are left."""
    _, _, text = _decode(content)
    lines = text.encode(errors="surrogateescape").decode(errors="replace").split("\n")
    if not lines[-1]:
        lines.pop()
    if not lines:
        return "[The file is empty.]"
    if first > len(lines):
        raise Unfit(f"the file has only {len(lines)} lines, so it has no line {first}")
    shown, size = list[str](), 0
    for number, whole in enumerate(lines[first - 1 : first - 1 + min(count, MOST_LINES)], first):
        line = whole.removesuffix("\r")
        if len(line) > LONGEST_LINE:
            line = f"{line[:LONGEST_LINE]} [{len(line) - LONGEST_LINE} more characters: use run to see them]"
        size += len(numbered := f"{number}\t{line}") + 1
        if size > MOST_SHOWN:
            break
        shown.append(numbered)
    last = first + len(shown) - 1
    if last < len(lines):
        shown.append(f"[Lines {first} to {last} of {len(lines)}. To go on: offset={last + 1}]")
    return "\n".join(shown)


def replace_once(content: bytes, old: str, new: str) -> tuple[bytes, int]:
    """Returns the new content and the line of the change. Every other byte stays as it was.

    `excerpt` hides the difference between LF and CRLF, so here either stands for both.
    """
    mark, encoding, text = _decode(content)
    old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
    if not old:
        raise Unfit("old_text is empty: give the text to replace, or use write to create a file")
    if old == new:
        raise Unfit("old_text and new_text are the same, so there is nothing to change")
    plain = text.replace("\r\n", "\n")
    start = _only_place(plain, old)
    line = plain.count("\n", 0, start)
    # The new lines end as this one does, or at the end of the file as the one before it.
    endings = re.findall(r"\r?\n", text)
    ending = endings[min(line, len(endings) - 1)] if endings else "\n"
    begin = start + endings[:line].count("\r\n")
    end = start + len(old) + endings[: line + old.count("\n")].count("\r\n")
    changed = text[:begin] + new.replace("\n", ending) + text[end:]
    return mark + changed.encode(encoding, "surrogateescape"), line + 1


def _only_place(text: str, old: str) -> int:
    places = [text.find(old)]
    while places[-1] >= 0 and len(places) <= _MOST_PLACES_NAMED:
        places.append(text.find(old, places[-1] + 1))  # Those that overlap count too.
    places.pop()
    if not places:
        nearly = old.strip() and " ".join(old.split()) in " ".join(text.split())
        advice = "it differs only in whitespace" if nearly else "read the file again"
        raise Unfit(f"old_text is not in the file: {advice}. Copy the text exactly, without the line numbers")
    if len(places) > 1:
        lines = ", ".join(str(text.count("\n", 0, place) + 1) for place in places)
        raise Unfit(f"old_text is in the file more than once (as on lines {lines}): include more of what surrounds it")
    return places[0]


def _decode(content: bytes) -> tuple[bytes, str, str]:
    """(byte order mark, encoding, text). Bytes that are not UTF-8 survive as surrogates."""
    mark, encoding = next((each for each in _MARKS if content.startswith(each[0])), (b"", "utf-8"))
    try:
        text = content[len(mark) :].decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Unfit("this is not a text file: use run, with a program that understands it")
    return mark, encoding, text
