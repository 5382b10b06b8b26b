"""The actor on each node, which runs that node's share of a pool or of a service."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from kidglove.errors import KidgloveError, SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.local_pool import MOST_SANDBOXES, Deadline, LocalPool
from kidglove.sandbox.pool_template import Recipe
from kidglove.sandbox.rpc.dispatcher import Dispatcher
from kidglove.sandbox.rpc.messages import Ended, Message, Reply, listed
from kidglove.sandbox.threads import on_thread
from kidglove.service.config import Template
from kidglove.service.fleet import distribution
from kidglove.service.fleet.deny_rules import kept_from_ray, private_paths
from kidglove.service.fleet.distribution import FileRef
from kidglove.service.fleet.requirements import Requirements
from kidglove.service.local_runner import HostedSandboxes, raise_file_limit
from kidglove.service.runner import Launch, TemplateFacts
from kidglove.service.stored_snapshots import SnapshotCache
from kidglove.storage.layers.snapshots import Snapshot

MOST_CALLS = 100_000  # at once. Many wait for output, and none may hold up another.

Outcome = tuple[Any, Exception | None]


class NodeActor:
    """What it does for either."""

    def __init__(self) -> None:
        raise_file_limit()
        self._snapshots = SnapshotCache()  # by digest

    async def call(self, request: tuple[str, tuple[Any, ...]]) -> Outcome:
        """The errors that a caller expects go back as they are. Ray would wrap them, and log their text."""
        method, arguments = request  # in one, since Ray serialises each argument by itself
        try:
            return await getattr(self, method)(*arguments), None
        except (KidgloveError, OSError, ValueError, TypeError) as error:
            return None, error

    async def outlive(self) -> None:
        """It never returns, so it fails when Ray finds that the node or this actor has died."""
        await asyncio.Event().wait()

    async def lacking(self, requirements: Requirements) -> list[str]:
        return await on_thread(requirements.lacking)

    async def receive_image(self, image: distribution.Wanted, packed_image: distribution.PackedImage) -> None:
        await on_thread(lambda: distribution.receive(image, packed_image))

    async def unpack(self, file_ref: FileRef | None) -> Snapshot | None:
        if file_ref is None:
            return None
        return await self._snapshots.get(file_ref.digest, lambda: on_thread(lambda: distribution.snapshot_in(file_ref)))

    async def pack(self, snapshot: Snapshot) -> FileRef:
        file_ref = await on_thread(lambda: distribution.put_file(snapshot.export))
        self._snapshots.keep(file_ref.digest, snapshot)
        return file_ref


class PoolActor(NodeActor):
    """The driver names each sandbox, so that it can close one whose making it did not wait for."""

    def __init__(self) -> None:
        super().__init__()
        self._pool: LocalPool | None = None
        self._edition = ""
        self._sizes = 0, 1
        self._sandboxes: dict[str, Dispatcher] = {}
        self._awaited: set[str] = set()

    async def open(self, edition: str, policy: Policy, file_ref: FileRef | None) -> None:
        """In place of any pool that it has."""
        snapshot = await self.unpack(file_ref)
        fresh = await on_thread(
            lambda: LocalPool(Recipe(None, kept_from_ray(policy), snapshot, ()), 0, MOST_SANDBOXES), LocalPool.close
        )
        spent, self._pool, self._edition = self._pool, fresh, edition
        fresh.resize(*self._sizes)
        if spent:
            await on_thread(spent.close)

    async def resize(self, warm: int, most: int) -> None:
        self._sizes = warm, most
        if self._pool:
            self._pool.resize(warm, most)

    async def ready(self) -> int:
        return self._pool.ready if self._pool else 0

    async def stop(self) -> None:
        """Claimed sandboxes run on."""
        if self._pool:
            await on_thread(self._pool.close)

    async def claim(self, name: str, edition: str) -> Message | None:
        """Its description, or None if the pool is of another edition."""
        if self._pool is None or edition != self._edition:
            return None
        try:
            return await self._adopt(name, self._pool.claim_on_loop(Deadline(None)))
        except SandboxError:
            if edition == self._edition:
                raise
            return None

    async def exchange(self, operation: str, fields: Message, data: bytes) -> Reply:
        return await self._sandbox(fields["sandbox"]).answer(operation, fields, data)

    async def snapshot(self, name: str, memory: bool) -> FileRef:
        handle = self._sandbox(name).handle
        return await self.pack(await on_thread(lambda: handle.snapshot(memory=memory)))

    async def reset(self, name: str, file_ref: FileRef | None) -> Message:
        sandbox, snapshot = self._sandbox(name), await self.unpack(file_ref)
        await on_thread(lambda: sandbox.handle.reset(snapshot))
        return sandbox.description()

    async def fork(self, name: str, twin: str) -> Message:
        return await self._adopt(twin, on_thread(self._sandbox(name).handle.fork, LocalHandle.close))

    async def close(self, name: str) -> Message:
        self._awaited.discard(name)
        if (sandbox := self._sandboxes.pop(name, None)) is None:
            return listed([])
        try:
            return listed(await on_thread(sandbox.handle.close))
        finally:
            sandbox.opened.release_all()

    async def _adopt(self, name: str, making: Awaitable[LocalHandle]) -> Message:
        self._awaited.add(name)
        try:
            handle = await making
            if name not in self._awaited:
                await on_thread(handle.close)
                raise Ended("the sandbox is closed")
        finally:
            self._awaited.discard(name)
        self._sandboxes[name] = Dispatcher(handle, is_trusted=True)  # The driver chose the policy.
        return self._sandboxes[name].description()

    def _sandbox(self, name: str) -> Dispatcher:
        if name not in self._sandboxes:
            raise Ended("the sandbox is closed")
        return self._sandboxes[name]


class RunnerActor(NodeActor):
    """Nothing that must last is kept on a node."""

    async def open(self, templates: Sequence[Template], private: Sequence[str]) -> dict[str, TemplateFacts]:
        narrowed = await on_thread(lambda: [replace(each, policy=kept_from_ray(each.policy)) for each in templates])
        self._sandboxes = HostedSandboxes(narrowed, [*private, *private_paths()])
        return await self._sandboxes.open()

    async def create(self, sandbox: str, launch: Launch, file_ref: FileRef | None) -> bool:
        return await self._sandboxes.start(sandbox, launch, await self.unpack(file_ref))

    async def snapshot(self, sandbox: str, memory: bool) -> FileRef:
        return await self.pack((await self._sandboxes.take_snapshot(sandbox, memory=memory))[0])

    async def forward(self, method: str, /, *arguments: object) -> Any:
        return await getattr(self._sandboxes, method)(*arguments)
