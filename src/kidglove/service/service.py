"""The life of every sandbox and snapshot. It knows neither HTTP nor how a sandbox is made.

Two orders keep a crash harmless. A snapshot is in the store before the database names it, and a client hears only
after that. It leaves the database before it leaves the store. So a crash can leave a stray, which the next start
sweeps away, and never a name without its snapshot.
"""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from kidglove import Denial
from kidglove.service import network
from kidglove.service.config import Tenant
from kidglove.service.database import Database
from kidglove.service.problems import Problem, explained, not_found, not_running, unsupported
from kidglove.service.records import SandboxRecord, SnapshotRecord, new_id
from kidglove.service.runner import Launch, Runner, StoreError, TemplateFacts
from kidglove.service.sandboxes import Held, Run, State
from kidglove.service.telemetry import Telemetry, log
from kidglove.service.tenants import Tenants

DEFAULT_TIMEOUT = 300


class Service:
    def __init__(self, runner: Runner, database: Database, tenants: Tenants, domain: str) -> None:
        self.runner = runner
        self.tenants = tenants
        self.domain = domain
        self.telemetry = Telemetry()
        self.is_draining = False
        self.templates: dict[str, TemplateFacts] = {}
        self.sandboxes = {each.id: Held(each, State.PAUSED) for each in database.all(SandboxRecord)}
        self.snapshots = {(each.tenant, each.id): each for each in database.all(SnapshotRecord)}
        self.undeleted: set[str] = set()  # keys that the store failed to delete
        self._database = database
        self._snapshots_under_way: list[str] = []  # the tenant of each
        self._naming = asyncio.Lock()

    async def open(self) -> None:
        pauses = {held.record.stored for held in self.sandboxes.values() if held.record.stored}
        if strays := await self.runner.sweep(pauses | {each.stored for each in self.snapshots.values()}):
            log("swept", snapshots=strays)
        self.templates = await self.runner.open()

    def token(self, sandbox: str, purpose: str) -> str:
        return hmac.new(self._database.secret.encode(), f"{purpose} {sandbox}".encode(), hashlib.sha256).hexdigest()

    def find(self, tenant: Tenant, sandbox: str) -> Held:
        held = self.sandboxes.get(sandbox)
        if held is None or held.record.tenant != tenant.name:
            raise not_found()
        return held

    def of(self, tenant: Tenant) -> list[Held]:
        return [held for held in self.sandboxes.values() if held.record.tenant == tenant.name]

    def template(self, tenant: Tenant, name: str) -> TemplateFacts:
        usable = [each for each in self.templates if tenant.templates is None or each in tenant.templates]
        if name not in usable:
            raise Problem(404, f"the template '{name}' was not found: this server has {', '.join(usable) or 'none'}")
        return self.templates[name]

    async def create(self, record: SandboxRecord, timeout: float, stored: str | None = None) -> Held:
        tenant = self.tenants.by_name[record.tenant]
        self._check_room(tenant, running=True, kept=True)
        held = self.sandboxes[record.id] = Held(record, State.STARTING)
        record.started = time.time()
        record.ends = record.started + timeout
        async with held.changing:
            try:
                await self._start(held, timeout, stored)
            except BaseException:
                self._drop(held)
                raise
        if held.is_gone:
            raise Problem(409, "the sandbox was killed while it started")
        self._note("created", held, template=record.template)
        return held

    async def connect(self, held: Held, timeout: float, **sizes: Any) -> bool:
        """Resume it if it is paused, and say whether it was. A running one keeps its size, and ends no sooner."""
        async with self._changing(held):
            record = held.record
            if held.state is State.RUNNING:
                record.ends = max(record.ends, time.time() + timeout)
                return False
            tenant = self.tenants.by_name[record.tenant]
            self.template(tenant, record.template)
            self._check_room(tenant, running=True)
            held.record = replace(record, was_drained=False, **sizes)
            held.become(State.STARTING)
            try:
                await self._start(held, timeout, record.stored)
                if record.was_drained or record.retention is not None:
                    # After a crash it must not be deleted for the time that it spent running.
                    await self._database.put(replace(held.record, paused=held.record.ends))
            except BaseException:
                held.end_run()
                await self.runner.kill(record.id)
                held.record = record
                held.become(State.PAUSED)
                raise
        if held.is_gone:
            raise not_found()
        self._note("resumed", held)
        return True

    async def running(self, held: Held, *, may_resume: bool = True) -> Run:
        await held.settle()
        record = held.record
        if held.state is State.PAUSED and may_resume and (record.resumes_on_use or record.was_drained):
            left = record.ends - time.time()
            longest = self.tenants.by_name[record.tenant].timeout
            await self.connect(held, left if record.was_drained and left > 0 else min(DEFAULT_TIMEOUT, longest))
        if held.run is None or held.is_gone:
            raise not_running()
        return held.run

    async def pause(self, held: Held, why: str, *, memory: bool = True) -> bool:
        """False if it was paused already. If this fails, the sandbox runs on. Memory is kept where it can be."""
        async with self._changing(held):
            old = held.record
            if held.state is State.PAUSED or (why == "timeout" and old.ends > time.time()):
                return False
            memory &= self._require_snapshots(held).keeps_memory
            held.become(State.PAUSING)
            try:
                key = await self.runner.snapshot(old.id, durable=True, memory=memory)
                paused = replace(
                    held.record, stored=key, stored_has_memory=memory, paused=time.time(), was_drained=why == "drain"
                )
                await self._record(paused, key)
            except BaseException:
                held.become(State.RUNNING)
                raise
            held.record = paused
            held.end_run()
            try:
                await self.runner.kill(old.id)
            finally:
                held.become(State.PAUSED)
        self._note("paused", held, why=why)
        await self.forget(old.stored)
        return True

    async def kill(self, held: Held, why: str) -> list[Denial]:
        """In any state. Its place in the quota is free at once."""
        self._drop(held)
        async with held.changing:
            held.end_run()
            late = await self.runner.kill(held.record.id)
            if held.record.stored:
                await self._database.delete(held.record)
        self._note("killed", held, why=why)
        await self.forget(held.record.stored)
        return late

    async def reset(self, held: Held, stored: str | None) -> None:
        """Start it afresh under the same id. If that fails, it is killed."""
        failure = None
        async with self._changing(held):
            self._require_running(held)
            held.become(State.STARTING)
            held.end_run()
            try:
                await self.runner.kill(held.record.id)
                await self._start(held, held.record.ends - time.time(), stored)
            except Exception as error:
                failure = error
                self._drop(held)
        if failure:
            await self.kill(held, "failed reset")
            raise failure
        self._note("reset", held)

    async def lose(self, held: Held, run: Run) -> None:
        """It has died by itself. As after a crash of the server, what remains is its latest pause."""
        async with held.changing:
            if held.run is not run:
                return
            held.end_run()
            await self.runner.kill(run.id)
            if held.record.stored:
                held.record.paused = time.time()
                held.become(State.PAUSED)
            else:
                self._drop(held)
        self._note("lost", held)

    async def amend(self, held: Held, **changes: Any) -> None:
        """Change its network rules or its retention."""
        async with self._changing(held):
            narrowing = network.narrowing_of(replace(held.record, **changes))
            if held.run and narrowing != network.narrowing_of(held.record):
                await self.runner.narrow(held.record.id, narrowing)
            held.record = record = replace(held.record, **changes)  # Its timeout may have been set meanwhile.
            if record.stored:
                await self._database.put(replace(record, paused=record.ends) if held.run else record)

    async def set_timeout(self, held: Held, timeout: float) -> None:
        await held.settle()
        if held.state is not State.RUNNING:
            raise Problem(404, not_running().message)
        held.record.ends = time.time() + timeout

    async def fork(self, held: Held, count: int, timeout: float) -> list[Held | Problem]:
        async with self._changing(held):
            memory = self._require_running(held).keeps_memory
            key = await self.runner.snapshot(held.record.id, durable=False, memory=memory)
        blank = replace(held.record, stored=None, paused=0, idempotency_key=None, request_digest=None)

        async def one() -> Held | Problem:
            try:
                return await self.create(replace(blank, id=new_id()), timeout, key)
            except Exception as error:
                return explained(error)

        try:
            return await asyncio.gather(*(one() for _ in range(count)))
        finally:
            await self.forget(key)

    async def snapshot(
        self, held: Held, name: str | None, *, memory: bool = True, lease: int | None = None
    ) -> SnapshotRecord:
        """One of the same name is replaced. One with a `lease` stays out of the store, and ends unless renewed."""
        tenant, identity = self.tenants.by_name[held.record.tenant], name or f"{new_id()}:default"
        self._check_room(tenant, kept=(tenant.name, identity) not in self.snapshots)
        self._snapshots_under_way.append(tenant.name)
        try:
            async with self._changing(held):
                memory &= self._require_running(held).keeps_memory
                key = await self.runner.snapshot(held.record.id, durable=not lease, memory=memory)
            source = held.record
            record = SnapshotRecord(identity, tenant.name, source.template, source.id, key, time.time(), bool(name))
            async with self._naming:
                if lease:
                    record.ends = record.started + lease
                else:
                    await self._record(record, key)
                replaced = self.snapshots.get((tenant.name, identity))
                self.snapshots[tenant.name, identity] = record
        finally:
            self._snapshots_under_way.remove(tenant.name)
        self._note("snapshotted", held, snapshot=identity)
        await self.forget(replaced.stored if replaced else None)
        return record

    async def delete_snapshot(self, tenant: Tenant, identity: str) -> None:
        async with self._naming:
            record = self.snapshots.get((tenant.name, identity))
            if record is None:
                raise Problem(404, "the snapshot was not found")
            if record.ends is None:
                await self._database.delete(record)
            del self.snapshots[tenant.name, identity]
        self.telemetry.event("snapshot_deleted", tenant.name, snapshot=identity)
        await self.forget(record.stored)

    async def forget(self, key: str | None) -> None:
        if key:
            try:
                await self.runner.forget(key)
                self.undeleted.discard(key)
            except StoreError as error:
                log("store_failed", level="error", reason=str(error))
                self.undeleted.add(key)

    async def _record(self, record: SandboxRecord | SnapshotRecord, key: str) -> None:
        try:
            await self._database.put(record)
        except StoreError:
            await self.forget(key)
            raise

    async def _start(self, held: Held, timeout: float, stored: str | None) -> None:
        record = held.record
        narrowing = network.narrowing_of(record)
        launch = Launch(
            record.template, stored, record.memory, record.cpus, narrowing if narrowing.deny else None, record.policy
        )
        with self.telemetry.start_seconds.time():
            await self.runner.create(record.id, launch)
        record.ends = time.time() + timeout
        held.run = Run(held, self.runner, self.telemetry)
        held.samples.clear()
        held.become(State.RUNNING)

    @asynccontextmanager
    async def _changing(self, held: Held) -> AsyncIterator[None]:
        async with held.changing:
            if held.is_gone:
                raise not_found()
            yield

    def _drop(self, held: Held) -> None:
        held.state = State.GONE
        self.sandboxes.pop(held.record.id, None)

    def _require_snapshots(self, held: Held) -> TemplateFacts:
        if not (facts := self.templates[held.record.template]).has_snapshots:
            raise unsupported(f"pausing, snapshots or forks on the {facts.backend} back end")
        return facts

    def _require_running(self, held: Held) -> TemplateFacts:
        if held.state is not State.RUNNING:
            raise Problem(409, "the sandbox is paused: connect to it first")
        return self._require_snapshots(held)

    def _check_room(self, tenant: Tenant, *, running: bool = False, kept: bool = False) -> None:
        """A running sandbox counts as kept too, so that a pause is never refused for want of room."""
        if running and self.is_draining:
            raise Problem(503, "the server is stopping", retry_after=1)
        own = self.of(tenant)
        if running and sum(held.state is not State.PAUSED for held in own) >= tenant.running:
            raise Problem(429, f"the quota of {tenant.running} running sandboxes is used up: kill or pause one")
        snapshots = sum(owner == tenant.name for owner, _ in self.snapshots)
        if kept and len(own) + snapshots + self._snapshots_under_way.count(tenant.name) >= tenant.kept:
            raise Problem(429, f"the quota of {tenant.kept} sandboxes and snapshots is used up: delete one")

    def _note(self, event: str, held: Held, **fields: str) -> None:
        self.telemetry.event(event, held.record.tenant, sandbox=held.record.id, **fields)
