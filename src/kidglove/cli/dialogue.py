"""One question and its answer, on a terminal."""

from __future__ import annotations

import os
import select
import termios
import time

from kidglove.approval.approval_socket import TIMEOUT
from kidglove.approval.questions import ALWAYS, NO, ONCE, SANDBOX, UNSANDBOXED, Answer, Question

_MENU = {
    ONCE: "[y] yes, once",
    SANDBOX: "[s] for this sandbox",
    ALWAYS: "[a] always in this project",
    NO: "[n MESSAGE] no, and tell the model why",
}
_WORDS = {"y": ONCE, "yes": ONCE, "once": ONCE, "s": SANDBOX, "sandbox": SANDBOX, "a": ALWAYS, "always": ALWAYS}
_WORD_TO_LEAVE = "outside"
# A command may have left the terminal with hidden text, another character set, or a sequence half written.
_PLAIN_TEXT = "\x18\x1b\\\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?25h"
_INPUT_MODES, _OUTPUT_MODES, _LOCAL_MODES = 0, 1, 3


def converse(terminal: int, question: Question, *, heading: str = "kidglove", withdrawn: int = -1) -> Answer | None:
    """None if no answer comes in time, or once `withdrawn` is readable."""
    saved = termios.tcgetattr(terminal)
    lines = termios.tcgetattr(terminal)
    lines[_INPUT_MODES] |= termios.ICRNL
    lines[_OUTPUT_MODES] |= termios.OPOST | termios.ONLCR
    lines[_LOCAL_MODES] |= termios.ICANON | termios.ECHO | termios.ECHOE | termios.ISIG
    try:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, lines)  # What was typed earlier is no answer to this.
        _show(terminal, f"{_PLAIN_TEXT}\n{heading}: {question}\n")
        deadline = time.monotonic() + TIMEOUT
        while True:
            _show(terminal, f"{_menu(question)}\n> ")
            watched = [terminal, withdrawn] if withdrawn >= 0 else [terminal]
            ready = select.select(watched, [], [], max(0, deadline - time.monotonic()))[0]
            typed = os.read(terminal, 4096) if ready == [terminal] else b""
            if not typed:
                _show(terminal, "\nno answer, which means no\n")
                return None
            if answer := understand(typed.decode(errors="replace"), question):
                return answer
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, saved)


def understand(typed: str, question: Question) -> Answer | None:
    """None for what is neither a yes nor a no. An empty line is a no."""
    first, _, rest = typed.strip().partition(" ")
    word = first.lower().rstrip(",:.")
    if word in ("", "n", "no"):
        return Answer(NO, rest.strip())
    choice = ({_WORD_TO_LEAVE: ONCE} if question.kind == UNSANDBOXED else _WORDS).get(word)
    return Answer(choice) if choice and choice in question.choices and not rest else None


def _menu(question: Question) -> str:
    if question.kind == UNSANDBOXED:
        return f"\x1b[1;31mtype {_WORD_TO_LEAVE} to run it with no sandbox\x1b[0m   {_MENU[NO]}"
    return "   ".join(_MENU[choice] for choice in question.choices)


def _show(terminal: int, text: str) -> None:
    with open(terminal, "wb", closefd=False) as screen:
        screen.write(text.encode())
