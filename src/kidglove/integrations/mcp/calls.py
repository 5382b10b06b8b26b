"""Tool calls that run on threads, and stop for questions that only the event loop can put to the client."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from mcp import types

from kidglove.approval.questions import Answer, Question

Work = Callable[["Call"], types.CallToolResult]

UNANSWERED = "The user did not answer."


class Asking:
    def __init__(self, question: Question, details: list[str]) -> None:
        self.question = question
        self.text = "\n".join([str(question), *details])
        self.answer: Future[Answer | str] = Future()

    def settle(self, answer: Answer | str) -> None:
        """With the person's answer, or with why there is none. The first counts."""
        with suppress(InvalidStateError):
            self.answer.set_result(answer)


class Call:
    def __init__(self, interrupt: Callable[[], None] | None) -> None:
        self.details: list[str] = []  # shown under each question, and safe to print
        self.remarks: list[str] = []  # for the model: why a question came to nothing
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[types.CallToolResult] = self._loop.create_future()
        self._interrupt = interrupt
        self._events: asyncio.Queue[Asking | None] = asyncio.Queue()
        self._lock = threading.Lock()
        self._asked: list[Asking] = []
        self._is_over = False
        self.cancelled = threading.Event()

    def ask(self, question: Question) -> Answer | None:
        """Blocks. For any thread but the loop's."""
        asking = Asking(question, self.details)
        with self._lock:
            if self._is_over:
                return None
            self._asked.append(asking)
        self._loop.call_soon_threadsafe(self._events.put_nowait, asking)
        answer = asking.answer.result()
        if isinstance(answer, Answer):
            return answer
        self.remarks.append(answer)
        return None

    async def next_question(self) -> Asking | None:
        """None once there is an outcome."""
        asking = None if self.outcome.done() else await self._events.get()
        return None if self.outcome.done() else asking

    def cancel(self) -> None:
        """On the loop, where the next call cannot begin meanwhile and be interrupted in its place."""
        self.cancelled.set()
        if self._refuse_questions() and self._interrupt:
            self._interrupt()

    def perform(self, work: Work) -> None:
        try:
            outcome: types.CallToolResult | Exception = work(self)
        except Exception as error:
            outcome = error
        self._refuse_questions()
        with suppress(RuntimeError):  # The loop ends when the client goes.
            self._loop.call_soon_threadsafe(self._finish, outcome)

    def _finish(self, outcome: types.CallToolResult | Exception) -> None:
        if isinstance(outcome, Exception):
            self.outcome.set_exception(outcome)
        else:
            self.outcome.set_result(outcome)
        self._events.put_nowait(None)

    def _refuse_questions(self) -> bool:
        """Returns whether this was the first time."""
        with self._lock:
            was_open, self._is_over = not self._is_over, True
        for asking in self._asked:
            asking.settle(UNANSWERED)
        return was_open


class Calls:
    """The shell takes one call at a time, and so do the files, so that two edits cannot undo each other."""

    def __init__(self) -> None:
        self._waiting = 0
        self._queues = {name: asyncio.Lock() for name in ("shell", "code", "files", "desktop")}
        self._current: dict[str, Call] = {}
        self._own = threading.local()

    def __len__(self) -> int:
        """Those that are running, and those that wait their turn."""
        return len(self._current) + self._waiting

    async def start(self, queue: str, work: Work, interrupt: Callable[[], None] | None = None) -> Call:
        self._waiting += 1
        try:
            await self._queues[queue].acquire()
        finally:
            self._waiting -= 1
        call = self._current[queue] = Call(interrupt)
        call.outcome.add_done_callback(lambda _: self._let_next_in(queue))
        threading.Thread(target=self._perform, args=(call, work), name="kidglove-mcp", daemon=True).start()
        return call

    def approve(self, question: Question) -> Answer | None:
        """The sandbox's approver. A held connection comes up on another thread, and goes with the shell's call."""
        call: Call | None = getattr(self._own, "call", None) or self._current.get("shell")
        call = call or self._current.get("code") or self._current.get("desktop")
        return call.ask(question) if call else None

    def cancel_all(self) -> None:
        for call in list(self._current.values()):
            call.cancel()

    def _perform(self, call: Call, work: Work) -> None:
        self._own.call = call
        call.perform(work)

    def _let_next_in(self, queue: str) -> None:
        del self._current[queue]
        self._queues[queue].release()
