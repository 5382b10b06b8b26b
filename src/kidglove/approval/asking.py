"""Putting questions to an approver, one at a time."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable

from kidglove.approval.questions import CHOICES, CONNECTION, NO, ONCE, Answer, Approver, Question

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
