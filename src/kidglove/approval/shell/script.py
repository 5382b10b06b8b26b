"""What reading a text yields. Control flow is dropped: every command counts as one that may run."""

from __future__ import annotations

MAX_CHARACTERS = 16 << 20
MAX_STEPS = 100_000  # words, quoted pieces and expansions; a command counts as three more, a heredoc as fifty
MAX_DEPTH = 40

GAP = "\ud800"  # a lone surrogate, which no real argument holds


class Unreadable(Exception):
    """A syntax error, or syntax that is left out on purpose."""


class TooBig(Exception):
    """A limit was passed, and reading ends."""


class Command:
    """One simple command. It has no words if it only assigns or redirects."""

    __slots__ = ("assignments", "fed", "source", "stdin", "words", "writes")

    def __init__(self) -> None:
        self.source = ""
        self.assignments: tuple[str, ...] = ()  # each is NAME=VALUE
        self.words: list[str] = []
        self.writes: tuple[str, ...] = ()  # the targets of redirects
        self.stdin: list[str] | None = None  # holds the text of a heredoc or here-string, once that is read
        self.fed = False  # its input or output is set up by text outside `source`


class Script:
    """Shared by the readers of one text and of all the texts nested in it."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.opaque: list[str] = []  # why the list of commands may be incomplete
        # The same, for everyday forms that hide a command only if a value was crafted to.
        self.doubts: list[str] = []
        self.functions: set[str] = set()
        self.numbers: set[str] = set()  # variables that are given a number
        self.texts: set[str] = set()  # variables that are given anything else
        self.evaluated: set[str] = set()  # variables whose value bash reads as arithmetic
        self.tested: set[str] = set()  # variables that stand unquoted in a test
        self.arrays: set[str] = set()
        self.printers: set[str] = set()  # programs whose output was taken to be a number
        self.reopens_output = False  # it redirects to /dev/stdout or the like
        self.swaps_output = False  # it points descriptor 1 or 2 at something that may be open for reading
        self.depth = 0
        self.steps = 0

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise TooBig("it has too many commands, words and expansions")

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TooBig(f"it is nested more than {MAX_DEPTH} deep")


# A word of a command, after quote removal: a string with GAP wherever a part is only known at run time.
# A plain `str` is exactly one argument. The subclasses say what else is known.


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
