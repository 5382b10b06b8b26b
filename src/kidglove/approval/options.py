"""Reading a program's options, from a list of the ones that are known."""

from __future__ import annotations

from collections.abc import Sequence

from kidglove.approval.shell.words import GAP, Several, could_be_flag


class Parsed:
    __slots__ = ("clear", "given", "operands")

    def __init__(self) -> None:
        self.given: list[tuple[str, str]] = []  # each option without its dashes, and its value
        self.operands: list[str] = []
        self.clear = True  # false if an option is unknown, or a word known only at run time could be one

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.given if name in names]


class Options:
    """As for getopt, `:` after an option means that it takes a value, and `?` that one may be attached."""

    def __init__(self, short: str = "", long: str = "") -> None:
        marks = zip(short, [*short[1:], ""], strict=False)
        self.short = {letter: mark if mark in ":?" else "" for letter, mark in marks if letter not in ":?"}
        self.long = {name.rstrip(":?"): name[-1] if name[-1] in ":?" else "" for name in long.split()}

    def read(self, words: Sequence[str], *, anywhere: bool = False) -> Parsed:
        """The first word is the program. Options end at the first operand, unless they may be `anywhere`."""
        parsed = Parsed()
        at = 1
        while at < len(words):
            word = words[at]
            at += 1
            if word == "--":
                break
            if not word.startswith("-") or word == "-":
                parsed.clear &= word == "-" or not could_be_flag(word)
                parsed.operands.append(word)
                if not anywhere:
                    break
                continue
            parsed.clear &= not isinstance(word, Several)
            if (awaits := self._option(word, parsed)) and at < len(words):
                parsed.clear &= not isinstance(words[at], Several)
                parsed.given.append((awaits, words[at]))
                at += 1
        parsed.operands += words[at:]
        return parsed

    def _option(self, word: str, parsed: Parsed) -> str:
        """Returns the name of an option whose value is the next word."""
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            parsed.clear &= name in self.long
            if self.long.get(name) == ":" and not equals:
                return name
            parsed.given.append((name, value))
            return ""
        for at in range(1, len(word)):
            letter = word[at]
            mark = self.short.get(letter)
            if mark is None or at > 64:
                parsed.clear = False
                break
            value = word[at + 1 :] if mark else ""
            if mark == ":" and not value:
                return letter
            parsed.given.append((letter, value))
            if mark:
                parsed.clear &= mark == "?" or bool(value.strip(GAP))  # left empty, it would take the next word
                break
        return ""
