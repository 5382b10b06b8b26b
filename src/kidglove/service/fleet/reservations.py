"""Room for sandboxes on a cluster.

Room is reserved from Ray a little at a time, as a placement group. Ray decides where each lies, and its autoscaler sees
those that wait. A node has our actor for as long as it has one of them.

One thread owns all the state here. Others post it tasks, which takes no lock, so a finalizer may too.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from weakref import WeakSet

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from kidglove.errors import KidgloveError, SandboxError
from kidglove.sandbox.local_pool import CLOSED, Sizing
from kidglove.sandbox.threads import in_background
from kidglove.service.fleet import cluster
from kidglove.service.fleet.actors import NodeActor
from kidglove.service.fleet.link import Link
from kidglove.service.fleet.requirements import Uploads, refusal

SLOTS = 8  # in one reservation
PROCESSORS = 0.5  # that one takes
_MOST_PENDING = 64
_ROUNDS = 1.0
_TIME_FOR_PREFERRED = 1.0


class _Reservation:
    def __init__(self) -> None:
        self.group: PlacementGroup | None = None
        self.link: Link | None = None
        self.used = self.forks = 0
        self.is_dropped = False


class Slot:
    """For one sandbox. Free it once."""

    def __init__(self, slots: Reservations, reservation: _Reservation, link: Link, *, is_fork: bool = False) -> None:
        self.link = link
        self._slots, self._reservation, self._is_fork = slots, reservation, is_fork

    def beside(self) -> Slot:
        """For a fork, which stays on this node and waits for nothing."""
        slot = Slot(self._slots, self._reservation, self.link, is_fork=True)
        self._slots.post(lambda: slot._count(1))
        return slot

    def free(self, last_act: Callable[[], object] = lambda: None) -> None:
        self._slots.post(last_act)
        self._slots.post(lambda: self._count(-1))

    def _count(self, change: int) -> None:
        if self._is_fork:
            self._reservation.forks += change
        else:
            self._reservation.used += change


class Reservations:
    """`prepare` makes a node's new actor ready. `on_shares` is told how many slots each node has."""

    def __init__(
        self,
        kind: type[NodeActor],
        sizing: Sizing,
        prepare: Callable[[Link], None],
        preferred: Sequence[str],
        on_shares: Callable[[dict[Link, int]], None] = lambda _: None,
    ) -> None:
        self.ready: tuple[Link, ...] = ()  # the nodes that are prepared
        self._kind, self._sizing, self._prepare, self._on_shares = kind, sizing, prepare, on_shares
        self._preferred = preferred
        self._uploads = Uploads()
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._waiting: deque[Future[Slot]] = deque()
        self._reservations: list[_Reservation] = []  # oldest first
        self._links: dict[str, Link] = {}
        self._unfit: dict[str, str] = {}
        self._shares: dict[Link, int] = {}
        self._is_closed = False
        self._is_exiting = False
        self._reserving: WeakSet[threading.Thread] = WeakSet()
        self._thread = in_background("fleet", self._keep)
        atexit.register(self._exit)

    def post(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def take(self, timeout: float | None) -> Slot:
        with self._asking() as asked:
            return asked.result(timeout)

    async def take_on_loop(self, timeout: float | None) -> Slot:
        with self._asking() as asked:
            return await asyncio.wait_for(asyncio.wrap_future(asked), timeout)

    @contextmanager
    def _asking(self) -> Iterator[Future[Slot]]:
        """Callers are served in order of arrival. One who stops waiting gives back what came too late."""
        asked: Future[Slot] = Future()
        self.post(lambda: self._waiting.append(asked))
        if self._is_closed and asked.cancel():
            raise SandboxError(CLOSED)
        try:
            yield asked
        except BaseException:
            if not asked.cancel() and not asked.exception():
                asked.result().free()
            raise

    def close(self) -> None:
        """What is in use stays reserved until it is freed."""
        self._is_closed = True
        self.post(lambda: None)

    def _exit(self) -> None:
        """Ray aborts a process that calls it while it shuts down. It clears away what is left by itself."""
        self._is_exiting = True
        self.close()
        self._thread.join()
        self._join_all()

    def _join_all(self) -> None:
        for thread in list(self._reserving):
            thread.join()

    # These run on the owning thread.

    def _keep(self) -> None:
        while ray.is_initialized() and not self._is_exiting:
            is_last = self._is_closed and not self._reservations
            try:
                with suppress(Empty):
                    self._tasks.get(timeout=0 if is_last else _ROUNDS)()
                    while True:
                        self._tasks.get_nowait()()
                self._serve()
                self._balance()
            except Exception as error:  # from Ray, when the head is lost. No caller may be left waiting.
                self._fail_waiters(SandboxError(f"the cluster failed: {cluster.reason_of(error)}"))
            if is_last:
                self._join_all()
                while not self._tasks.empty():  # A group that came too late.
                    self._tasks.get()()
                atexit.unregister(self._exit)
                break
        self._is_closed = True
        self._serve()

    def _serve(self) -> None:
        if self._is_closed:
            self._fail_waiters(SandboxError(CLOSED))
        self._waiting = deque(asked for asked in self._waiting if not asked.cancelled())
        in_use = sum(each.used for each in self._reservations)
        self._sizing.note(in_use + len(self._waiting), time.monotonic())
        usable = [each for each in self._reservations if each.link in self._shares]
        while self._waiting and in_use < self._sizing.most:
            # Those beyond what is wanted are left to empty, so that they can be given back.
            roomy = [each for each in usable[: self._wanted] if each.used < SLOTS]
            if not roomy:
                break
            chosen, asked = min(roomy, key=lambda each: each.used), self._waiting.popleft()
            if chosen.link and asked.set_running_or_notify_cancel():
                chosen.used += 1
                in_use += 1
                asked.set_result(Slot(self, chosen, chosen.link))

    @property
    def _wanted(self) -> int:
        return 0 if self._is_closed else math.ceil(self._sizing.wanted / SLOTS)

    def _balance(self) -> None:
        ranked = sorted(self._reservations, key=lambda each: each.link not in self._shares)
        self._drop([each for each in ranked[self._wanted :] if not each.used and not each.forks])
        if self._unfit and not self.ready and (error := refusal(self._unfit)):
            self._fail_waiters(error)
            return
        pending = sum(each.link is None for each in self._reservations)
        for _ in range(min(self._wanted - len(self._reservations), _MOST_PENDING - pending)):
            self._reservations.append(reservation := _Reservation())
            self._reserving.add(in_background("fleet", self._reserve, reservation, list(self._unfit)))

    def _placed(self, reservation: _Reservation, group: PlacementGroup, node: str) -> None:
        reservation.group = group
        if reservation.is_dropped or node in self._unfit:
            self._drop([reservation])
            return
        if node not in self._links:
            self._links[node] = Link(self._kind, node, self._uploads, lambda link: self.post(lambda: self._lost(link)))
            in_background("fleet", self._open, self._links[node])
        reservation.link = self._links[node]
        self._share_out()

    def _opened(self, link: Link) -> None:
        self.ready += (link,)
        self._share_out()
        if link.is_lost:
            self._lost(link)

    def _failed(self, link: Link, error: Exception) -> None:
        if self._links.get(link.node) is link:  # Otherwise it was given back meanwhile.
            self._unfit[link.node] = str(error) if isinstance(error, KidgloveError) else cluster.reason_of(error)
            self._drop([each for each in self._reservations if each.link is link])

    def _lost(self, link: Link) -> None:
        if link in self.ready:  # Otherwise `_open` is about to report.
            self._drop([each for each in self._reservations if each.link is link])

    def _drop(self, reservations: list[_Reservation]) -> None:
        if not reservations:
            return
        for each in reservations:
            each.is_dropped = True
        self._reservations = [each for each in self._reservations if not each.is_dropped]
        self._share_out()
        for each in reservations:
            if each.group:
                remove_placement_group(each.group)

    def _share_out(self) -> None:
        counts = Counter(each.link for each in self._reservations)
        for link in [link for link in self._links.values() if link not in counts]:
            del self._links[link.node]
            link.end()
        self.ready = tuple(link for link in self.ready if link in counts)
        self._shares = {link: counts[link] * SLOTS for link in self.ready}
        self._on_shares(self._shares)

    def _fail_waiters(self, error: Exception) -> None:
        while self._waiting:
            if (asked := self._waiting.popleft()).set_running_or_notify_cancel():
                asked.set_exception(error)

    # These wait, each on a thread of its own.

    def _reserve(self, reservation: _Reservation, unfit: list[str]) -> None:
        try:
            placed = None
            if preferred := [node for node in self._preferred if node not in unfit]:
                selector = {cluster.NODE_ID: f"in({','.join(preferred)})"}
                placed = _reserved(selector, _TIME_FOR_PREFERRED, lambda: False)
            placed = placed or _reserved(
                cluster.none_of(unfit), _ROUNDS, lambda: not (reservation.is_dropped or self._is_closed)
            )
        except Exception as error:
            failure = SandboxError(f"the cluster failed: {cluster.reason_of(error)}")
            self.post(lambda: self._fail_waiters(failure))
            time.sleep(_ROUNDS)
        self.post(lambda: self._placed(reservation, *placed) if placed else self._drop([reservation]))

    def _open(self, link: Link) -> None:
        try:
            self._prepare(link)
        except Exception as error:
            failure = error
            self.post(lambda: self._failed(link, failure))
        else:
            self.post(lambda: self._opened(link))


def _reserved(
    selector: dict[str, str], seconds: float, goes_on: Callable[[], bool]
) -> tuple[PlacementGroup, str] | None:
    """The group and its node."""
    group = placement_group([{"CPU": PROCESSORS}], bundle_label_selector=[selector])
    while ray.is_initialized():
        if group.wait(seconds) and (node := placement_group_table(group)["bundles_to_node_id"][0]):
            return group, node
        if not goes_on():
            remove_placement_group(group)
            break
    return None
