"""A word of a command, after quote removal: a string with GAP wherever a part is only known at run time.

A plain `str` is exactly one argument. The subclasses say what else is known.
"""

from __future__ import annotations

GAP = "\ud800"  # a lone surrogate, which no real argument holds


class Number(str):
    """One argument that is a whole number, such as `$?`."""


class Several(str):
    """Any number of arguments, each of this shape: a glob or braces."""


class Numbers(Several):
    """Any number of whole numbers, such as `{1..9}`."""


class Split(Several):
    """An unquoted expansion. Its gaps may hold whole arguments of any shape."""


class Variable(Split):
    """An unquoted `$name`, and nothing else."""

    name = ""


def is_numeric(word: str) -> bool:
    return isinstance(word, Number | Numbers) or (word.isascii() and word.removeprefix("-").isdigit()) or not word


def could_be(word: str, literal: str) -> bool:
    if GAP not in word:
        return word == literal
    if isinstance(word, Number | Numbers):
        return is_numeric(literal)
    if isinstance(word, Split):
        return True
    return literal.startswith(word.partition(GAP)[0]) and literal.endswith(word.rpartition(GAP)[2])


def could_be_flag(word: str) -> bool:
    return word.startswith(("-", GAP)) or isinstance(word, Split)
