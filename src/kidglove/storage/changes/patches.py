"""A change in the format of `git diff --binary`."""

from __future__ import annotations

import base64
import difflib
import hashlib
import os
import stat
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kidglove.errors import KidgloveError
from kidglove.policy.paths import is_within
from kidglove.storage.changes import baseline, git_parts, git_refs
from kidglove.storage.changes.compare import Comparison, Pair, left_out
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, parent_of
from kidglove.storage.merging import common_start
from kidglove.text import printable
from kidglove.workspace import committed, repos

LARGEST_FILE = 256 << 20
_CONTEXT = 3
_MOST_LINES_MATCHED = 20_000  # Matching is quadratic at worst. Beyond this, the differing stretch is replaced whole.
_LINE_LENGTHS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

Section = tuple[str, bytes, str]  # a path, its part of the patch, and a summary


class Blob(NamedTuple):
    mode: bytes
    content: bytes | None  # None if it is too large

    @property
    def is_link(self) -> bool:
        return self.mode == b"120000"

    @property
    def is_program(self) -> bool:
        return self.mode == b"100755"

    @property
    def name(self) -> bytes:
        content = self.content or b""
        return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest().encode()


def sections(folder: str, *, binary: bool, shown: Sequence[str] | None = None) -> tuple[list[Section], list[str]]:
    """Also returns what is left out. What git has no words for gets a summary and an empty part.

    `shown` is for a person: only those paths, if any, and one line for each other folder that git ignores.
    """
    with Comparison(folder) as comparison:
        changes = [pair for pair in comparison.changes if not shown or _is_among(pair.path, shown)]
        parents = {parent_of(pair.path) for pair in changes}
        ignored = set() if shown is None else _ignored(comparison, changes, shown)
        found, folded = [], Counter[str]()
        for pair in (pair for pair in changes if pair.exclusion is None and not git_parts.split(pair.path)[0]):
            if above := [each for each in (pair.path, *folders_above(pair.path)) if each in ignored]:
                folded[above[-1]] += 1
                continue
            part, summary = _section(comparison, pair, binary)
            if part or pair.path not in parents or pair.same_content:
                found.append((pair.path, part, summary))
        for top, count in folded.items():
            found.append((f"{top}/", b"", f"{count:,} path{'s' * (count > 1)} that git ignores; name it to see them"))
        remarks = list(comparison.baseline.get("remarks", []))
        for each in (each for each in git_refs.of_change(comparison) if not shown or _is_among(each.top, shown)):
            found.append((each.top, b"", each.summary()))
            if each.top in comparison.baseline.get("references", {}):
                has_diverged = each.has_diverged(baseline.conflicts_in(comparison, each))
                remarks += [each.remark(each.kept_aside())] if has_diverged else []
        return found, left_out(changes) + remarks


def _is_among(path: str, tops: Sequence[str]) -> bool:
    return any(not top or is_within(path, top) for top in tops)


def _ignored(comparison: Comparison, changes: list[Pair], shown: Sequence[str]) -> set[str]:
    """Folders, with all that has changed in them. The sandbox's own ignore files count only for what it made."""
    workspace, upper = comparison.constraints["workspace"], f"{comparison.folder}/upper"
    files = {pair.path for pair in changes if not (is_folder(pair.new or pair.old) or git_parts.split(pair.path)[0])}
    folders = {f"{folder}/" for path in files for folder in folders_above(path)}
    new = {pair.path + "/" * is_folder(pair.new) for pair in changes if pair.old is None}
    worktree, found = repos.worktree_of(f"{workspace}/.") or workspace, set()
    for top, place, asked in ((worktree, workspace, files | folders), (upper, upper, new)) if folders else ():
        paths = committed.ignored(top, [f"{place}/{each}" for each in asked], is_trusted=top == worktree)
        found |= {path[len(place) + 1 :] for path in paths}
    ignored = {folder[:-1] for folder in found & folders}
    opened = [top for top in shown if not ignored.isdisjoint((top, *folders_above(top)))]
    ignored -= {folder for path in (*(files - found), *shown) for folder in folders_above(path)}
    return {folder for folder in ignored if not _is_among(folder, opened)}


def _section(comparison: Comparison, pair: Pair, binary: bool) -> tuple[bytes, str]:
    old, new = _blob(comparison.host, pair.path, pair.old), _blob(comparison.upper, pair.path, pair.new)
    if new and (content := baseline.merged(comparison, pair)) is not None:
        new = new._replace(content=content)
    if binary and any(blob and blob.content is None for blob in (old, new)):
        raise KidgloveError(
            f"{printable(pair.path)} is larger than {LARGEST_FILE >> 20} MiB, too large for a patch: use"
            " `kidglove diff --stat`, or apply that path first"
        )
    part, counts = (b"", []) if pair.same_content and old == new else between(pair.path, old, new, binary=binary)
    return part, ", ".join(filter(None, [_what_happened(pair), *counts])) or "has a new hard link"


def between(path: str, old: Blob | None, new: Blob | None, *, binary: bool) -> tuple[bytes, list[str]]:
    """One path's part of a patch, and its counts of lines."""
    if old and new and old.is_link != new.is_link:
        parts = [_file(path, old, None, binary), _file(path, None, new, binary)]
    else:
        parts = [_file(path, old, new, binary)] if old or new else []
    return b"".join(part for part, _ in parts), [counts for _, counts in parts]


def _what_happened(pair: Pair) -> str:
    if pair.old is None or pair.new is None:
        return f"deleted {_kind(pair.old)}" if pair.old else f"new {_kind(pair.new)}"
    if _kind(pair.old) != _kind(pair.new):
        return f"{_kind(pair.old)} to {_kind(pair.new)}"
    before, after = stat.S_IMODE(pair.old.st_mode), stat.S_IMODE(pair.mode)
    return f"mode {before:03o} to {after:03o}" if before != after else ""


def _kind(status: os.stat_result | None) -> str:
    mode = status.st_mode if status else 0
    return (
        "folder" if is_folder(status) else "link" if stat.S_ISLNK(mode) else "FIFO" if stat.S_ISFIFO(mode) else "file"
    )


def _blob(tree: Tree, path: str, status: os.stat_result | None) -> Blob | None:
    if status and stat.S_ISLNK(status.st_mode):
        return Blob(b"120000", os.fsencode(tree.target(path)))
    if status and stat.S_ISREG(status.st_mode):
        content = tree.read(path, status.st_size) if status.st_size <= LARGEST_FILE else None
        return Blob(b"100755" if status.st_mode & stat.S_IXUSR else b"100644", content)
    return None


def _file(path: str, old: Blob | None, new: Blob | None, binary: bool) -> tuple[bytes, str]:
    left, right = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    head = b"diff --git %s %s\n" % (left, right)
    if old and new:
        head += b"old mode %s\nnew mode %s\n" % (old.mode, new.mode) if old.mode != new.mode else b""
    elif blob := old or new:
        head += b"%s file mode %s\n" % (b"deleted" if old else b"new", blob.mode)
    before, after = old.content if old else b"", new.content if new else b""
    if before is None or after is None:
        return head + b"Too large to show\n", "large"
    if old and new and before == after:
        return head, ""
    head += b"index %s..%s" % (old.name if old else b"0" * 40, new.name if new else b"0" * 40)
    head += b" %s\n" % old.mode if old and new and old.mode == new.mode else b"\n"
    left, right = left if old else b"/dev/null", right if new else b"/dev/null"
    if b"\0" in before or b"\0" in after:
        if binary:
            return head + b"GIT binary patch\n" + _literal(after) + _literal(before), "binary"
        return head + b"Binary files %s and %s differ\n" % (left, right), "binary"
    if before == after:
        return head, ""
    lines = list(_hunks(_lines(before), _lines(after)))
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in (b"+", b"-"))
    return head + b"--- %s\n+++ %s\n" % (left, right) + b"".join(lines), f"+{added} -{removed}"


def _quoted(path: str) -> bytes:
    raw = os.fsencode(path)
    escaped = b"".join(b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte for byte in raw)
    return raw if escaped == raw and b" " not in raw else b'"%s"' % escaped


def _literal(content: bytes) -> bytes:
    packed, most = zlib.compress(content), len(_LINE_LENGTHS)
    pieces = (packed[start : start + most] for start in range(0, len(packed), most))
    lines = (b"%c%s\n" % (_LINE_LENGTHS[len(piece) - 1], base64.b85encode(piece, pad=True)) for piece in pieces)
    return b"literal %d\n%s\n" % (len(content), b"".join(lines))


def _lines(content: bytes) -> list[bytes]:
    *whole, rest = content.split(b"\n")
    return [line + b"\n" for line in whole] + [rest + b"\n\\ No newline at end of file\n"] * bool(rest)


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield b"@@ -%s +%s @@\n" % (_range(group[0][1], group[-1][2]), _range(group[0][3], group[-1][4]))
        for tag, old_start, old_end, new_start, new_end in group:
            yield from ((b" " if tag == "equal" else b"-") + line for line in old[old_start:old_end])
            if tag != "equal":
                yield from (b"+" + line for line in new[new_start:new_end])


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Matches only what lies between the common start and the common end."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        start = common_start(old, new)
        end = common_start(old[start:][::-1], new[start:][::-1])
        middles = old[start : len(old) - end], new[start : len(new) - end]
        is_small = max(map(len, middles)) <= _MOST_LINES_MATCHED
        inner = difflib.SequenceMatcher(None, *middles).get_matching_blocks()[:-1] if is_small else []
        return [
            difflib.Match(0, 0, start),
            *(difflib.Match(start + match.a, start + match.b, match.size) for match in inner),
            difflib.Match(len(old) - end, len(new) - end, end),
        ]
