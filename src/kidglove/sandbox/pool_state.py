"""A pool's sandboxes, the callers who wait for one, and the threads that keep the two in balance.

A finalizer can run in the midst of anything, so what one may call (`free`, `withdraw`, `abandon`) takes no lock.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.sandbox.member import Claimed, is_fit, is_running
from kidglove.sandbox.sizing import Backoff, Sizing
from kidglove.sandbox.template import Recipe, Template
from kidglove.text import printable

if TYPE_CHECKING:
    from kidglove.sandbox.local.runtime import Runtime

_ROUNDS = 1.0  # seconds between looks for dead members
_MOST_LOOKS = 50  # in one round
_MOST_WORKERS = 8
_CLOSED = "the pool is closed"


class Ticket:
    """A caller's place in the queue. `wake` is called, with the lock held, when there is something to collect."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake
        self.error: KidgloveError | None = None


class PoolState:
    def __init__(self, recipe: Recipe, size: int, max_size: int | None) -> None:
        self.sizing = Sizing(size, max_size)
        self._template = Template(recipe)
        self._backoff = Backoff()
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._updating = threading.Lock()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._is_closed = False
        self._next_round = 0.0
        self._looked_at = 0
        self._waiting: dict[Ticket, None] = {}  # oldest first
        self._withdrawn: deque[Ticket] = deque()
        # Every sandbox is in just one of these six, and together they never exceed the upper bound.
        self._starting = self._closing = 0
        self._unwanted: list[Runtime] = []
        self.ready: deque[Runtime] = deque()
        self._offers: dict[Ticket, Runtime] = {}
        self._claimed: set[Runtime] = set()
        self._workers: list[threading.Thread] = []
        atexit.register(self.close)
        try:
            # A start mostly waits for other processes, so one more than the cores keeps those busy.
            for _ in range(min((os.cpu_count() or 1) + 1, _MOST_WORKERS, self.sizing.most)):
                worker = threading.Thread(target=self._work, name="kidglove-pool", daemon=True)
                worker.start()
                self._workers.append(worker)
        except BaseException:
            self.close()
            raise

    def join(self, ticket: Ticket) -> None:
        """Must be followed by `withdraw`, unless `collect` has returned a sandbox."""
        self._require_open()
        with self._lock:
            self._waiting[ticket] = None
            self._serve()
            # While many are left, the refill can wait, and so does not compete with this caller's first command.
            if 2 * len(self.ready) <= self.sizing.least:
                self._ring()

    def collect(self, ticket: Ticket) -> Claimed | None:
        """Call once woken. None means that the offer fell through, and the ticket will be woken again."""
        offer = self._offers.get(ticket)
        is_good = offer is not None and is_fit(offer)
        with self._lock:
            if ticket.error:
                raise ticket.error
            if offer is None or self._offers.get(ticket) is not offer:
                return None
            if is_good:
                self._claimed.add(self._offers.pop(ticket))
                return Claimed(offer, self.free)
            self._cancel_offers([ticket])
            self._serve()
            self._ring()
            return None

    def withdraw(self, ticket: Ticket) -> None:
        self._withdrawn.append(ticket)
        self._ring()

    def free(self, member: Runtime) -> None:
        self._claimed.discard(member)
        self._ring()

    def update(self, changes: dict[str, object]) -> None:
        self._require_open()
        with self._updating:
            spent = Template(self._template.recipe._replace(**changes))
            with self._lock:
                if not self._is_closed:
                    self._template, spent = spent, self._template
                    self._backoff = Backoff()
                    self._clear()
                    self._ring()
            spent.close()
        self._require_open()

    def abandon(self) -> None:
        """Close, without waiting."""
        self._is_closed = True
        self._ring()

    def close(self) -> None:
        if os.getpid() == self._owner:
            self.abandon()
            with self._lock:
                self._serve()
            for worker in self._workers:
                worker.join()
            self._finish()

    def _finish(self) -> None:
        atexit.unregister(self.close)
        self._template.close()

    def _require_open(self) -> None:
        if os.getpid() != self._owner:
            raise SandboxError("a pool belongs to the process that made it: make another after forking")
        if self._is_closed:
            raise SandboxError(_CLOSED)

    def _ring(self) -> None:
        if self._bell.empty():  # A worker that finds something to do rings for the next.
            self._bell.put(None)

    # These need the lock held.

    def _serve(self) -> None:
        """Take back what was not collected, and make offers in order of arrival."""
        while self._withdrawn:
            ticket = self._withdrawn.popleft()
            self._waiting.pop(ticket, None)
            if ticket in self._offers:
                self.ready.appendleft(self._offers.pop(ticket))
        if self._is_closed:
            self._clear()
            self._turn_away(SandboxError, _CLOSED)
        while self.ready and self._waiting:
            ticket = next(iter(self._waiting))
            del self._waiting[ticket]
            self._offers[ticket] = self.ready.popleft()
            ticket.wake()
        self.sizing.note(len(self._claimed) + len(self._offers) + len(self._waiting), time.monotonic())

    def _cancel_offers(self, tickets: list[Ticket]) -> None:
        self._unwanted += map(self._offers.pop, tickets)
        self._waiting = dict.fromkeys(tickets) | self._waiting

    def _clear(self) -> None:
        self._cancel_offers(list(self._offers))
        self._unwanted += self.ready
        self.ready.clear()

    def _turn_away(self, kind: type[KidgloveError], why: str) -> None:
        waiting, self._waiting = self._waiting, {}
        for ticket in waiting:
            ticket.error = kind(why)
            ticket.wake()

    def _next_job(self, now: float) -> Callable[[], None] | None:
        self._serve()
        useful = self._starting + len(self.ready) + len(self._offers) + len(self._claimed)
        if useful > self.sizing.wanted and len(self.ready) > self.sizing.least:
            self._unwanted.append(self.ready.popleft())
        if self._unwanted:
            self._closing += 1
            return partial(self._retire, self._unwanted.pop())
        if self._is_closed:
            return None
        if now >= self._next_round:
            self._next_round = now + _ROUNDS
            # A look wakes the guest, so a large pool takes several rounds. Each claim has a look of its own.
            first = self._looked_at if self._looked_at < len(self.ready) else 0
            self._looked_at = first + _MOST_LOOKS
            return partial(self._weed, list(islice(self.ready, first, self._looked_at)))
        if useful < self.sizing.wanted and useful + self._closing < self.sizing.most and now >= self._backoff.until:
            self._starting += 1
            return partial(self._start, self._template)
        return None

    # These run on the workers.

    def _work(self) -> None:
        while True:
            with self._lock:
                now, is_last = time.monotonic(), self._is_closed
                job = self._next_job(now)
                pause = self._backoff.until - now
            if job:
                self._ring()
                job()
            elif is_last:
                self._ring()
                return self._finish()
            else:
                with suppress(Empty):
                    self._bell.get(timeout=pause if 0 < pause < _ROUNDS else _ROUNDS)

    def _start(self, template: Template) -> None:
        try:
            member = template.start()
        except Exception as error:
            with self._lock:
                self._starting -= 1
                if template is self._template and self._backoff.note_failure(time.monotonic()) and not self._is_closed:
                    kind = PolicyError if isinstance(error, PolicyError) else SandboxError
                    self._turn_away(kind, f"the pool cannot start a sandbox: {printable(str(error) or repr(error))}")
        else:
            with self._lock:
                self._starting -= 1
                self._backoff = Backoff()
                (self.ready if template is self._template else self._unwanted).append(member)

    def _retire(self, member: Runtime) -> None:
        with suppress(KidgloveError, OSError):  # Nobody ran anything in it, and `gc` clears what may be left.
            member.close()
        with self._lock:
            self._closing -= 1

    def _weed(self, members: list[Runtime]) -> None:
        for dead in (member for member in members if not is_running(member)):
            with self._lock:
                if dead in self.ready:
                    self.ready.remove(dead)
                    self._unwanted.append(dead)
