"""What the service does unasked: expiry, the reaper, and draining."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from kidglove.service.problems import explained
from kidglove.service.sandboxes import Held, State
from kidglove.service.service import Service
from kidglove.service.telemetry import log

_EXPIRY_ROUNDS = 0.1
_SLOW_ROUNDS = 5.0
_FASTEST_REAPER = 0.5
_LOOKS_A_SECOND = 20  # Each wakes a sandbox.
_AFTER_A_FAILED_PAUSE = 10.0
_PAUSES_AT_ONCE = 8


class Upkeep:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._rounds: list[asyncio.Task[None]] = []
        self._expiring: dict[Held, asyncio.Task[None]] = {}

    def start(self) -> None:
        for pause, work in (
            (lambda: _EXPIRY_ROUNDS, self._expire),
            (lambda: min(_SLOW_ROUNDS, _FASTEST_REAPER + len(self._service.sandboxes) / _LOOKS_A_SECOND), self._reap),
            (lambda: _SLOW_ROUNDS, self._delete_again),
        ):
            self._rounds.append(asyncio.create_task(_repeat(pause, work)))

    async def drain(self) -> None:
        """Pause what runs, so that it is there after a restart."""
        service = self._service
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(*self._expiring.values())
        room = asyncio.Semaphore(_PAUSES_AT_ONCE)

        async def put_away(held: Held) -> None:
            async with room:
                await held.settle()
                if held.run and not await _tried(held, service.pause(held, "drain")):
                    log("lost", level="error", tenant=held.record.tenant, sandbox=held.record.id)

        await asyncio.gather(*map(put_away, list(service.sandboxes.values())))

    async def _expire(self) -> None:
        now = time.time()
        for held in self._service.sandboxes.values():
            if held not in self._expiring and _is_due(held, now):
                self._expiring[held] = asyncio.create_task(self._end(held))

    async def _end(self, held: Held) -> None:
        try:
            if not _is_due(held, time.time()):
                return
            if held.state is State.PAUSED or not held.record.pauses_on_timeout:
                await _tried(held, self._service.kill(held, "timeout"))
            elif not await _tried(held, self._service.pause(held, "timeout", memory=held.record.timeout_keeps_memory)):
                held.record.ends = time.time() + _AFTER_A_FAILED_PAUSE  # Its files exist nowhere else.
        finally:
            del self._expiring[held]

    async def _reap(self) -> None:
        service = self._service
        runs = {name: held.run for name, held in service.sandboxes.items()}
        survey = await service.runner.survey()
        for name in survey.dead:
            if run := runs.get(name):
                await service.lose(run.held, run)
        for name in survey.running - service.sandboxes.keys() - runs.keys():
            await service.runner.kill(name)
        for snapshot in list(service.snapshots.values()):
            if snapshot.ends and snapshot.ends < time.time():
                await service.delete_snapshot(service.tenants.by_name[snapshot.tenant], snapshot.id)

    async def _delete_again(self) -> None:
        for key in list(self._service.undeleted):
            await self._service.forget(key)


def _is_due(held: Held, now: float) -> bool:
    if held.state is State.PAUSED:
        return (deleted_at := held.record.deleted_at) is not None and deleted_at <= now
    return held.state is State.RUNNING and held.record.ends <= now


async def _tried(held: Held, work: Awaitable[object]) -> bool:
    try:
        await work
    except Exception as error:
        log("upkeep_failed", level="error", sandbox=held.record.id, reason=explained(error).message)
        return False
    return True


async def _repeat(pause: Callable[[], float], work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception as error:
            log("upkeep_failed", level="error", reason=explained(error).message)
        await asyncio.sleep(pause())
