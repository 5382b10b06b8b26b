"""The actor that runs one node's share of a service's sandboxes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from kidglove import Snapshot
from kidglove.sandbox.hosting import on_thread
from kidglove.service.config import Template
from kidglove.service.fleet.host import Host
from kidglove.service.fleet.parcels import Parcel
from kidglove.service.fleet.shield import private_paths, shielded
from kidglove.service.local.runner import LocalRunner
from kidglove.service.local.shelf import Shelf
from kidglove.service.local.templates import Prepared
from kidglove.service.runner import Launch, TemplateFacts


class _Hatch:
    """In place of a shelf. Snapshots only pass through, since nothing that must last may be on a node."""

    def __init__(self) -> None:
        self.passing: dict[str, Snapshot] = {}

    async def put(self, snapshot: Snapshot, *_: object, **__: object) -> str:
        self.passing[key := os.urandom(16).hex()] = snapshot
        return key

    async def get(self, key: str) -> Snapshot:
        return self.passing[key]


class _NodeRunner(LocalRunner):
    def __init__(self, templates: Sequence[Template], private: Sequence[str], hatch: _Hatch) -> None:
        hidden = [*private, *private_paths()]
        self._templates = {
            each.name: Prepared(replace(each, policy=shielded(each.policy)), hidden) for each in templates
        }
        self._shelf = cast(Shelf, hatch)
        self._hosted = {}


class RunnerHost(Host):
    async def open(self, templates: Sequence[Template], private: Sequence[str]) -> dict[str, TemplateFacts]:
        self._hatch = _Hatch()
        self._runner = await on_thread(lambda: _NodeRunner(templates, private, self._hatch))
        return await self._runner.open()

    async def create(self, sandbox: str, launch: Launch, parcel: Parcel | None) -> None:
        key = await self._hatch.put(await self.unpack(parcel)) if parcel else None
        try:
            await self._runner.create(sandbox, replace(launch, snapshot=key))
        finally:
            self._hatch.passing.pop(key or "", None)

    async def snapshot(self, sandbox: str, memory: bool) -> Parcel:
        key = await self._runner.snapshot(sandbox, durable=False, memory=memory)
        return await self.pack(self._hatch.passing.pop(key))

    async def forward(self, method: str, /, *arguments: object, **options: object) -> Any:
        return await getattr(self._runner, method)(*arguments, **options)
