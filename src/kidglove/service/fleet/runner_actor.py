"""The actor that runs one node's share of a service's sandboxes. Nothing that must last is kept on a node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kidglove.sandbox.threads import on_thread
from kidglove.service.config import Template
from kidglove.service.fleet.actor import NodeActor
from kidglove.service.fleet.deny_rules import kept_from_ray, private_paths
from kidglove.service.fleet.object_store import FileRef
from kidglove.service.local_runner import HostedSandboxes
from kidglove.service.runner import Launch, TemplateFacts


class RunnerActor(NodeActor):
    async def open(self, templates: Sequence[Template], private: Sequence[str]) -> dict[str, TemplateFacts]:
        narrowed = await on_thread(lambda: [replace(each, policy=kept_from_ray(each.policy)) for each in templates])
        self._sandboxes = HostedSandboxes(narrowed, [*private, *private_paths()])
        return await self._sandboxes.open()

    async def create(self, sandbox: str, launch: Launch, file_ref: FileRef | None) -> bool:
        return await self._sandboxes.start(sandbox, launch, await self.unpack(file_ref) if file_ref else None)

    async def snapshot(self, sandbox: str, memory: bool) -> FileRef:
        return await self.pack((await self._sandboxes.take_snapshot(sandbox, memory=memory))[0])

    async def forward(self, method: str, /, *arguments: object) -> Any:
        return await getattr(self._sandboxes, method)(*arguments)
