"""Matching one rule against the words of one command. Nothing here backtracks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

from kidglove.approval.shell.words import GAP, Number, Numbers, Several, Split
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
