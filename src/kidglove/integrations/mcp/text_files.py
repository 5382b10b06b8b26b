"""The read, write and edit tools.

Each is a plain command in the sandbox. So it has a command's rights, meets the same rules and questions, is in the
audit log, and has its refusals explained. A file is written in place, which keeps its mode and its links.
"""

import codecs
import hashlib
import os
import re
import shlex

from kidglove.errors import KidgloveError
from kidglove.integrations.mcp.calls import Call
from kidglove.sandbox.results import Result
from kidglove.sandbox.sandbox import Sandbox
from kidglove.text import printable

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
LARGEST_FILE = 8 << 20
_TIMEOUT = 30  # A FIFO would keep the command waiting for ever.
_CHECKSUM_DIGITS = 16
_PREVIEW_LINES = 20
_PREVIEW_WIDTH = 200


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


class Files:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def read(self, path: str, offset: int, limit: int) -> str:
        return excerpt(self._load(path), offset, limit)

    def write(self, call: Call, path: str, content: str) -> str:
        call.details = _preview("+", content)
        data = content.encode()
        folder = os.path.dirname(path)
        self._store(path, data, first=f"mkdir -p {_word(folder)} && " if folder else "")
        return f"Wrote {len(data)} bytes to {path}."

    def edit(self, call: Call, path: str, old: str, new: str) -> str:
        before = self._load(path)
        after, line = replace_once(before, old, new)
        call.details = _preview("-", old) + _preview("+", new)
        # The person may save the file while a question is open. And a grant may reveal that what was read was a mask.
        checksum = hashlib.sha256(before).hexdigest()[:_CHECKSUM_DIGITS]
        self._store(path, after, first=f"sha256sum < {_word(path)} | grep -q ^{checksum} && ")
        return f"Replaced the text at line {line} of {path}."

    def _load(self, path: str) -> bytes:
        result = self._sandbox.run(f"head -c {LARGEST_FILE + 1} {_word(path)}", timeout=_TIMEOUT)
        if result.limit == "output" or len(result.stdout_bytes) > LARGEST_FILE:
            raise Unfit(
                f"{path} is over {LARGEST_FILE >> 20} MiB, or over the policy's output limit:"
                " use run, with grep or sed, to work on part of it"
            )
        _check(result, f"{path} was not read")
        return result.stdout_bytes

    def _store(self, path: str, content: bytes, first: str = "") -> None:
        if len(content) > LARGEST_FILE:
            raise Unfit(f"{path} would be over {LARGEST_FILE >> 20} MiB: have a command generate it instead")
        result = self._sandbox.run(f"{first}cat > {_word(path)}", stdin=content, timeout=_TIMEOUT)
        if result.exit_code == 1 and not (result.stderr or result.denials or result.limit):  # grep's silent no
            raise Unfit(f"{path} is no longer as it was read, so nothing was written: read it again")
        _check(result, f"writing {path} failed")
        full = os.path.normpath(os.path.join(self._sandbox.workspace, path))
        for denial in result.denials:  # The write may have succeeded, and be withheld from the host.
            if f"{full}/".startswith(f"{denial.target}/"):
                raise Unfit(str(denial))


def _word(path: str) -> str:
    if not path or "\0" in path:
        raise Unfit("path is empty or holds a NUL: give an absolute path, or one relative to the workspace")
    if path == "~" or path.startswith("~/"):
        raise Unfit("~ is not expanded: give an absolute path, or one relative to the workspace")
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def _check(result: Result, what: str) -> None:
    if result.exit_code == 0 and not result.limit:
        return
    causes = [str(denial) for denial in result.denials] or [result.stderr.strip()[-1000:]]
    if result.limit:
        causes.append("it is not a regular file" if result.limit == "timeout" else f"the {result.limit} limit was hit")
    raise Unfit(f"{what}: {'; '.join(filter(None, causes))}")


def _preview(sign: str, text: str) -> list[str]:
    lines = text.removesuffix("\n").split("\n") if text else []
    shown = [line[:_PREVIEW_WIDTH] + "…" * (len(line) > _PREVIEW_WIDTH) for line in lines[:_PREVIEW_LINES]]
    rest = [f"  ({len(lines) - len(shown)} more lines are not shown)"] * (len(lines) > len(shown))
    return [f"  {sign} {printable(line)}" for line in shown] + rest
