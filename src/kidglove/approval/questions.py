"""What a person is asked, and what they can answer."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable, Sequence

from kidglove.record import Record
from kidglove.text import printable

Approver = Callable[["Question"], "Answer | bool | Awaitable[Answer | bool | None] | None"]

ONCE, SANDBOX, ALWAYS, NO = CHOICES = ("once", "sandbox", "always", "no")
COMMAND, ACCESS, CONNECTION, UNSANDBOXED = "command", "access", "connection", "unsandboxed"

_HEADINGS = {
    COMMAND: "Run this command?",
    ACCESS: "Give this command more access? It stays in the sandbox.",
    CONNECTION: "Let the sandbox connect to this host?",
    UNSANDBOXED: "RUN THIS OUTSIDE THE SANDBOX? It will have all your files, keys and network.",
}


class Access(Record):
    """What a command asks for beyond the policy. Only a person can grant it."""

    read: Sequence[str] = ()  # paths, as for --read; a relative one starts at the command's folder
    write: Sequence[str] = ()
    hosts: Sequence[str] = ()  # as for --allow-host
    git_commit: bool = False
    unsandboxed: bool = False
    reason: str = ""  # the asker's own words


class Question(Record):
    """Its texts may come from a model or a sandbox: `str()` is safe to print."""

    kind: str  # "command", "access", "connection" or "unsandboxed"
    command: str  # empty for a connection
    reason: str
    grants: tuple[str, ...] = ()  # what a yes gives, as flags
    choices: tuple[str, ...] = CHOICES

    def __str__(self) -> str:
        # The bar keeps a command's own lines from passing for ours.
        lines = [f"  | {line}" for line in self.command.split("\n") if self.command]
        lines += [f"  why: {self.reason}", *(f"  grants: {grant}" for grant in self.grants)]
        return "\n".join([_HEADINGS[self.kind], *map(printable, lines)])


class Answer(Record):
    choice: str  # "once", "sandbox" (until it closes), "always" (saved for this workspace) or "no"
    message: str = ""  # with "no": what the model is told


# Putting questions to an approver, one at a time.


NOBODY = Answer(NO)
# A client that is refused tries again at once, and each try would be a question.
_REFUSAL_LASTS = 60.0


class Asker:
    def __init__(self, approver: Approver | None, record: Callable[[Question, Answer], None]) -> None:
        self._approver = approver
        self._record = record
        self._one_at_a_time = threading.RLock()
        self._refused: dict[Question, tuple[float, Answer]] = {}

    def ask(self, pose: Callable[[], Question | None], keep: Callable[[Answer], None]) -> Answer | None:
        """`pose` is called when the person is free, and returns None if an earlier answer has settled the matter.

        `keep` gets a yes before the next question is posed. `NOBODY` means that there was no answer.
        """
        arrived = time.monotonic()
        with self._one_at_a_time:
            question = pose()
            if question is None:
                return None
            now = time.monotonic()
            self._refused = {key: no for key, no in self._refused.items() if no[0] > now - _REFUSAL_LASTS}
            when, earlier = self._refused.get(question, (0.0, None))
            if earlier and (when > arrived or question.kind == CONNECTION):
                return earlier
            answer = NOBODY
            try:
                answer = self._put(question)
            finally:
                self._record(question, answer)
            if answer.choice == NO:
                self._refused[question] = time.monotonic(), answer
            else:
                keep(answer)
            return answer

    def _put(self, question: Question) -> Answer:
        given: object = self._approver(question) if self._approver else None
        if hasattr(given, "__await__"):
            given = _awaited(given)
        if given is None:
            return NOBODY
        if isinstance(given, bool):
            return Answer(ONCE if given else NO)
        if not isinstance(given, Answer):
            raise TypeError(f"an approver returns an Answer, True, False or None, not {type(given).__name__}")
        if given.choice in question.choices:
            return given
        if given.choice in CHOICES:  # a yes for longer than this question allows
            return Answer(question.choices[-2])
        raise ValueError(f"an answer's choice is one of {', '.join(CHOICES)}")


def _awaited(pending: Awaitable[object]) -> object:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> object:
        return await pending

    with ThreadPoolExecutor(1) as pool:  # This thread may be running a loop of its own.
        return pool.submit(asyncio.run, wait()).result()
