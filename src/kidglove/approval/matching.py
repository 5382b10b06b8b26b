"""Matching the words of one command against a rule, or against a program's known options. Nothing here backtracks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

from kidglove.approval.shell.script import GAP, Number, Numbers, Several, Split, could_be_flag
from kidglove.policy.patterns import pieces_match
from kidglove.policy.values import WORD_END, rule_pieces

_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")


def system_name(program: str) -> str:
    """`ls` for /usr/bin/ls. Any other path is left as it is."""
    folder, _, name = program.rpartition("/")
    return name if folder in _SYSTEM_FOLDERS else program


def joined(words: Sequence[str]) -> str:
    return WORD_END.join(words) + WORD_END


class Matcher:
    def __init__(self, parts: list[str]) -> None:
        self.parts = parts
        self.whole_words = parts[0].count(WORD_END)  # how many leading words are spelled out

    def matches(self, text: str) -> bool:
        """Whether it matches whatever the gaps turn out to be: each must fall under a wildcard."""
        return pieces_match(self.parts, text)

    def could_match(self, words: Sequence[str]) -> bool:
        """Whether some filling of the gaps matches. Bit N of a state says that N characters of the rule are matched."""
        _, stars, goal = self._automaton
        state = 1
        for word in words:
            if isinstance(word, Several):
                vanishes = not isinstance(word, Split) or not word.strip(GAP)
                reached = self._after(state, word) | (state if vanishes else 0)
                while not isinstance(word, Split) and (more := self._after(reached, word) & ~reached):
                    reached |= more
                state = reached
            else:
                state = self._after(state, word)
            if not state or state & goal & stars:
                break
        return bool(state & goal)

    @cached_property
    def _automaton(self) -> tuple[dict[str, int], int, int]:
        places: dict[str, int] = {}
        stars, bit = 0, 1
        for number, part in enumerate(self.parts):
            stars |= bit if number else 0
            for char in part:
                places[char] = places.get(char, 0) | bit
                bit <<= 1
        return places, stars, bit

    def _after(self, state: int, word: str) -> int:
        places, stars, goal = self._automaton
        # To stay quick, the middle of a huge word is taken as unknown, which can only add matches.
        text = word if len(word) < 2000 else word[:500] + GAP + word[-500:]
        for char in text + WORD_END:
            if char != GAP:
                state = (state & places.get(char, 0)) << 1 | state & stars
                if not state:
                    break
                continue
            passable = goal - 1
            if isinstance(word, Number | Numbers):
                passable = sum(places.get(digit, 0) for digit in "-0123456789")
            elif not isinstance(word, Split):
                passable &= ~places.get(WORD_END, 0)
            # The carry of an addition runs from each set bit to the end of its passable stretch.
            state |= ((state & passable) + passable) ^ passable
        return state


@lru_cache(maxsize=8192)
def granting(rule: str) -> Matcher:
    first, *rest = rule_pieces(rule)
    program, end, arguments = first.partition(WORD_END)
    return Matcher([(system_name(program) if end else program) + end + arguments, *rest])


@lru_cache(maxsize=8192)
def restricting(rule: str, home: str) -> Matcher:
    """A program is known by its last name, wherever it is, and `~` is the home folder."""
    first, *rest = rule_pieces(rule)
    program, end, arguments = first.partition(WORD_END)
    if end and "=" not in program:
        first = program.rpartition("/")[2] + end + arguments
    parts = [first, *rest]
    return Matcher(
        [
            part.replace(f"{WORD_END}~/", f"{WORD_END}{home}/").replace(
                f"{WORD_END}~{WORD_END}", WORD_END + home + WORD_END
            )
            for part in parts
        ]
    )


# Reading a program's options, from a list of the ones that are known.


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
