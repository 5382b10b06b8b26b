"""The patterns of `hide` and `protect`. They read like lines of a .gitignore file."""

from __future__ import annotations

import os

from kidglove.policy.globs import components, glob_matches, has_wildcards, name_matches
from kidglove.policy.paths import is_within, normalise, split_root
from kidglove.record import Record
from kidglove.text import printable

__all__ = ["Pattern", "glob_matches"]


class Pattern(Record):
    anchor: str | None  # an absolute folder, taken literally; None stands for the workspace
    glob: str  # relative to the anchor; empty for the anchor itself

    @classmethod
    def parse(cls, text: str, anchor: str | None = None) -> Pattern:
        """Raise ValueError for text that would not mean what its author expects."""
        _refuse_foreign_syntax(text)
        root, rest = split_root(text)
        if root is None and _is_bare_name(text):
            name = text.rstrip("/")
            return cls(anchor, "**/*" if name == "**" else f"**/{name}")
        names = _simplify(components(rest))
        if root is None:
            return cls(None, "/".join(names)) if anchor is None else _anchored(anchor, names)
        # Plain leading folders join the anchor, so that `at` resolves the symlinks among them.
        count = len(_plain_prefix(names[:-1]))
        return _anchored("/".join([root, *names[:count]]), names[count:])

    def at(self, workspace: str | os.PathLike[str]) -> Pattern:
        """Return the pattern as it applies to real paths, given this workspace."""
        return _anchored(os.path.realpath(self.anchor or workspace), components(self.glob))

    def matches(self, path: str) -> bool:
        """Whether the pattern names this very path. What lies beneath a match does not itself match."""
        anchor = self._known_anchor()
        return is_within(path, anchor) and glob_matches(self.glob, path[len(anchor) :])

    def matches_name(self, name: str) -> bool:
        """A cheap filter: if this is false, no path that ends in the name matches."""
        last = self.glob.rpartition("/")[2]
        return last in ("", "..") or name_matches(last, name)

    def base(self) -> str:
        """Return the deepest path that is, or contains, every match."""
        return os.path.join(self._known_anchor(), *_plain_prefix(components(self.glob)))

    def is_literal(self) -> bool:
        return not has_wildcards(self.glob)

    def __str__(self) -> str:
        return printable(os.path.normpath(os.path.join(self.anchor or "", self.glob)))

    def _known_anchor(self) -> str:
        if self.anchor is None:
            raise ValueError(f"{self} is relative to a workspace: call at() first")
        return self.anchor


def _refuse_foreign_syntax(text: str) -> None:
    """Other tools give these a meaning. Here they would match nothing, and so hide nothing."""
    if text.startswith("!"):
        raise ValueError("negation with ! is not supported: use a narrower pattern, or ./! for a plain !")
    if "\\" in text:
        raise ValueError("backslashes are not supported: separate folders with /, and write [*] for a plain *")
    if "[[:" in text:
        raise ValueError("named classes are not supported: write a range such as [0-9]")
    if any("," in piece.partition("}")[0] and "}" in piece for piece in text.split("{")[1:]):
        raise ValueError("{a,b} is not supported: list each alternative as a pattern of its own")
    if text != text.strip():
        raise ValueError("it starts or ends with a space: remove that, or write [ ] if it is in the name")


def _is_bare_name(text: str) -> bool:
    name = text.rstrip("/")
    return "/" not in name and name not in (".", "..")


def _simplify(names: list[str]) -> list[str]:
    """Drop `.`, inner `..` and trailing `**`: a rule for a folder already covers what is in it."""
    kept: list[str] = []
    for name in names:
        if name == ".." and kept and kept[-1] != "..":
            if has_wildcards(kept.pop()):
                raise ValueError(".. cannot follow a wildcard")
        elif name != ".":
            kept.append(name)
    while kept and kept[-1] == "**":
        kept.pop()
    return kept


def _anchored(folder: str, names: list[str]) -> Pattern:
    ups = names.count("..")  # all at the front, once simplified
    return Pattern(normalise(folder + "/.." * ups), "/".join(names[ups:]))


def _plain_prefix(names: list[str]) -> list[str]:
    for index, name in enumerate(names):
        if has_wildcards(name):
            return names[:index]
    return names
