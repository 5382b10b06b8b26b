"""A pool's sandboxes, the callers who wait for one, and the threads that keep the two in balance.

A finalizer can run in the midst of anything, so what one may call (`_free`, `_withdraw`, `abandon`) takes no lock.
"""

import asyncio
import atexit
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.policy.units import parse_duration
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.pool_template import Recipe, Template
from kidglove.sandbox.threads import in_background, on_thread, setter, wait_for_event
from kidglove.text import printable

MOST_SANDBOXES = 10_000
MEMORY = 15.0  # seconds; a peak counts for one to two of these

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_TRIES = 3
_ROUNDS = 1.0  # seconds between looks for dead entries
_MOST_LOOKS = 50  # in one round
_MOST_WORKERS = 8
_FIXES = "or raise max_size"
CLOSED = "the pool is closed"


class Sizing:
    """`least` spare ones beside those in use, or as many in all as were lately in use at once."""

    def __init__(self, size: int, max_size: int | None) -> None:
        self.least, self.most = size, size if max_size is None else max_size
        for name, value in (("size", self.least), ("max_size", self.most)):
            if type(value) is not int:
                raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
            if not 0 <= value <= MOST_SANDBOXES:
                raise ValueError(f"{name} must be from 0 to {MOST_SANDBOXES:,}")
        if self.most < max(self.least, 1):
            raise ValueError("max_size must be at least 1, and no less than size: raise it")
        self.wanted = size
        self._peak = self._earlier_peak = 0
        self._since = 0.0

    def note(self, in_use: int, now: float) -> None:
        """`in_use` includes the callers who wait."""
        if now - self._since >= MEMORY:
            self._earlier_peak, self._peak, self._since = self._peak, 0, now
        self._peak = max(self._peak, in_use)
        self.wanted = min(self.most, max(self.least + in_use, self._peak, self._earlier_peak))


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0
        self._failures = 0
        self._pause = _FIRST_PAUSE

    def note_failure(self, now: float) -> bool:
        """Whether it is time to tell the callers. Starts that fail together count as one."""
        if now >= self.until:
            self._failures += 1
            self.until = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._failures >= _TRIES


class Deadline:
    def __init__(self, timeout: float | str | None) -> None:
        try:
            self.seconds = None if timeout is None else min(parse_duration(timeout), threading.TIMEOUT_MAX / 2)
        except ValueError as error:
            raise ValueError(f"timeout: {error}") from None
        self._began = time.monotonic()

    @property
    def left(self) -> float | None:
        return None if self.seconds is None else max(0, self._began + self.seconds - time.monotonic())

    def missed(self, most: int, fixes: str) -> TimeoutError:
        return TimeoutError(
            f"no sandbox was ready within {self.seconds:g} s, in a pool of at most {most}:"
            f" close those that you have claimed, wait longer, {fixes}"
        )


class BasePool(ABC):
    """What the exported pools are made of: sandboxes on this machine, or on a cluster."""

    def __init__(self, size: int, max_size: int | None) -> None:
        self._sizing = Sizing(size, max_size)
        self._pid = os.getpid()
        self._is_closed = False

    @property
    @abstractmethod
    def ready(self) -> int: ...

    @abstractmethod
    def claim(self, deadline: Deadline) -> Handle: ...

    @abstractmethod
    async def claim_on_loop(self, deadline: Deadline) -> Handle:
        """A caller who waits takes no thread."""

    @abstractmethod
    def update(self, changes: dict[str, object]) -> None:
        """To the fields of its Recipe."""

    @abstractmethod
    def abandon(self) -> None:
        """Close, without waiting. A finalizer may call it."""

    @abstractmethod
    def close(self) -> None: ...

    def _require_open(self) -> None:
        if os.getpid() != self._pid:
            raise SandboxError("a pool belongs to the process that made it: make another after forking")
        if self._is_closed:
            raise SandboxError(CLOSED)


class _Waiter:
    """A caller's place in the queue. `wake` is called, with the lock held, when there is something to collect."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake
        self.error: KidgloveError | None = None


class LocalPool(BasePool):
    def __init__(self, recipe: Recipe, size: int, max_size: int | None) -> None:
        super().__init__(size, max_size)
        self._template = Template(recipe)
        self._backoff = Backoff()
        self._lock = threading.Lock()
        self._updating = threading.Lock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._next_round = 0.0
        self._looked_at = 0
        self._waiting: dict[_Waiter, None] = {}  # oldest first
        self._withdrawn: deque[_Waiter] = deque()
        # Every sandbox is in just one of these six, and together they never exceed the upper bound.
        self._starting = self._closing = 0
        self._unwanted: list[LocalHandle] = []
        self._ready: deque[LocalHandle] = deque()
        self._offers: dict[_Waiter, LocalHandle] = {}
        self._claimed: set[LocalHandle] = set()
        self._workers: list[threading.Thread] = []
        atexit.register(self.close)
        try:
            # A start mostly waits for other processes, so one more than the cores keeps those busy.
            for _ in range(min((os.cpu_count() or 1) + 1, _MOST_WORKERS, self._sizing.most)):
                self._workers.append(in_background("pool", self._work))
        except BaseException:
            self.close()
            raise

    @property
    def ready(self) -> int:
        return len(self._ready)

    def claim(self, deadline: Deadline) -> LocalHandle:
        calls: SimpleQueue[None] = SimpleQueue()
        waiter = _Waiter(lambda: calls.put(None))
        try:
            self._join(waiter)
            with suppress(Empty):
                while True:
                    calls.get(timeout=deadline.left)
                    if handle := self._collect(waiter):
                        return handle
            raise deadline.missed(self._sizing.most, _FIXES)
        except BaseException:
            self._withdraw(waiter)
            raise

    async def claim_on_loop(self, deadline: Deadline) -> LocalHandle:
        called = asyncio.Event()
        waiter = _Waiter(setter(called))
        try:
            self._join(waiter)
            await asyncio.sleep(0)  # An offer that was made at once arrives now, so a timeout of 0 can see it.
            while await wait_for_event(called, deadline.left):
                called.clear()
                if handle := await on_thread(partial(self._collect, waiter), lambda late: late and late.close()):
                    return handle
            raise deadline.missed(self._sizing.most, _FIXES)
        except BaseException:
            self._withdraw(waiter)
            raise

    def resize(self, least: int, most: int) -> None:
        self._sizing.least, self._sizing.most = least, most
        self._wake_worker()

    def _join(self, waiter: _Waiter) -> None:
        """Must be followed by `_withdraw`, unless `_collect` has returned a sandbox."""
        self._require_open()
        with self._lock:
            self._waiting[waiter] = None
            self._serve()
            # While many are left, the refill can wait, and so does not compete with this caller's first command.
            if 2 * len(self._ready) <= self._sizing.least:
                self._wake_worker()

    def _collect(self, waiter: _Waiter) -> LocalHandle | None:
        """Call once woken. None means that the offer fell through, and the waiter will be woken again."""
        offer = self._offers.get(waiter)
        is_good = offer is not None and _is_fit(offer)
        with self._lock:
            if waiter.error:
                raise waiter.error
            if offer is None or self._offers.get(waiter) is not offer:
                return None
            if is_good:
                self._claimed.add(self._offers.pop(waiter))
                offer.on_close = self._free
                return offer
            self._cancel_offers([waiter])
            self._serve()
            self._wake_worker()
            return None

    def _withdraw(self, waiter: _Waiter) -> None:
        self._withdrawn.append(waiter)
        self._wake_worker()

    def _free(self, entry: LocalHandle) -> None:
        self._claimed.discard(entry)
        self._wake_worker()

    def update(self, changes: dict[str, object]) -> None:
        self._require_open()
        with self._updating:
            spent = Template(self._template.recipe._replace(**changes))
            with self._lock:
                if not self._is_closed:
                    self._template, spent = spent, self._template
                    self._backoff = Backoff()
                    self._clear()
                    self._wake_worker()
            spent.close()
        self._require_open()

    def abandon(self) -> None:
        self._is_closed = True
        self._wake_worker()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.abandon()
            with self._lock:
                self._serve()
            for worker in self._workers:
                worker.join()
            self._finish()

    def _finish(self) -> None:
        atexit.unregister(self.close)
        self._template.close()

    def _wake_worker(self) -> None:
        if self._wakeups.empty():  # A worker that finds something to do wakes the next.
            self._wakeups.put(None)

    # These need the lock held.

    def _serve(self) -> None:
        """Take back what was not collected, and make offers in order of arrival."""
        while self._withdrawn:
            waiter = self._withdrawn.popleft()
            self._waiting.pop(waiter, None)
            if waiter in self._offers:
                self._ready.appendleft(self._offers.pop(waiter))
        if self._is_closed:
            self._clear()
            self._fail_waiters(SandboxError, CLOSED)
        while self._ready and self._waiting:
            waiter = next(iter(self._waiting))
            del self._waiting[waiter]
            self._offers[waiter] = self._ready.popleft()
            waiter.wake()
        self._sizing.note(len(self._claimed) + len(self._offers) + len(self._waiting), time.monotonic())

    def _cancel_offers(self, waiters: list[_Waiter]) -> None:
        self._unwanted += map(self._offers.pop, waiters)
        self._waiting = dict.fromkeys(waiters) | self._waiting

    def _clear(self) -> None:
        self._cancel_offers(list(self._offers))
        self._unwanted += self._ready
        self._ready.clear()

    def _fail_waiters(self, kind: type[KidgloveError], why: str) -> None:
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting:
            waiter.error = kind(why)
            waiter.wake()

    def _next_job(self, now: float) -> Callable[[], None] | None:
        self._serve()
        useful = self._starting + len(self._ready) + len(self._offers) + len(self._claimed)
        if useful > self._sizing.wanted and len(self._ready) > self._sizing.least:
            self._unwanted.append(self._ready.popleft())
        if self._unwanted:
            self._closing += 1
            return partial(self._retire, self._unwanted.pop())
        if self._is_closed:
            return None
        if now >= self._next_round:
            self._next_round = now + _ROUNDS
            # A look wakes init, so a large pool takes several rounds. Each claim has a look of its own.
            first = self._looked_at if self._looked_at < len(self._ready) else 0
            self._looked_at = first + _MOST_LOOKS
            return partial(self._drop_dead, list(islice(self._ready, first, self._looked_at)))
        if useful < self._sizing.wanted and useful + self._closing < self._sizing.most and now >= self._backoff.until:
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
                self._wake_worker()
                job()
            elif is_last:
                self._wake_worker()
                return self._finish()
            else:
                with suppress(Empty):
                    self._wakeups.get(timeout=pause if 0 < pause < _ROUNDS else _ROUNDS)

    def _start(self, template: Template) -> None:
        try:
            entry = template.start()
        except Exception as error:
            with self._lock:
                self._starting -= 1
                if template is self._template and self._backoff.note_failure(time.monotonic()) and not self._is_closed:
                    kind = PolicyError if isinstance(error, PolicyError) else SandboxError
                    self._fail_waiters(kind, f"the pool cannot start a sandbox: {printable(str(error) or repr(error))}")
        else:
            with self._lock:
                self._starting -= 1
                self._backoff = Backoff()
                (self._ready if template is self._template else self._unwanted).append(entry)

    def _retire(self, entry: LocalHandle) -> None:
        with suppress(KidgloveError, OSError):  # Nobody ran anything in it, and `gc` clears what may be left.
            entry.close()
        with self._lock:
            self._closing -= 1

    def _drop_dead(self, entries: list[LocalHandle]) -> None:
        for dead in (entry for entry in entries if not _is_running(entry)):
            with self._lock:
                if dead in self._ready:
                    self._ready.remove(dead)
                    self._unwanted.append(dead)


def _is_running(entry: LocalHandle) -> bool:
    try:
        return entry.runtime.is_alive()
    except OSError:
        return False


def _is_fit(entry: LocalHandle) -> bool:
    """No command has run in it, so a denial can only say that its proxy has ended."""
    return _is_running(entry) and not entry.runtime.network_denials(float("inf"))
