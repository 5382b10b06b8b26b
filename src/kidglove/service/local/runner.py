"""LocalRunner."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from kidglove import Denial, KidgloveError, Pty
from kidglove.policy.network import Narrowing
from kidglove.sandbox import hosting
from kidglove.sandbox.garbage import collect_garbage
from kidglove.sandbox.hosting import on_thread
from kidglove.sandbox.local.streams import Channel
from kidglove.service.config import Template
from kidglove.service.local.hosted import Hosted, Running
from kidglove.service.local.shelf import Shelf
from kidglove.service.local.store import open_store
from kidglove.service.local.templates import Prepared
from kidglove.service.runner import (
    Action,
    Command,
    Entry,
    Exit,
    Gone,
    Launch,
    Output,
    Runner,
    Scan,
    TemplateFacts,
    Usage,
)


class LocalRunner(Runner):
    """`instance` names this service in the `store`. `transit` is a folder of its own, for passing files."""

    def __init__(
        self, templates: Sequence[Template], store: str, instance: str, transit: str, private_paths: Sequence[str] = ()
    ) -> None:
        shutil.rmtree(transit, ignore_errors=True)
        os.makedirs(transit, 0o700, exist_ok=True)
        self._templates = {each.name: Prepared(each, private_paths) for each in templates}
        self._shelf = Shelf(open_store(store, instance, transit), instance)
        self._hosted: dict[str, Hosted] = {}

    async def open(self) -> dict[str, TemplateFacts]:
        await on_thread(collect_garbage)
        for template in self._templates.values():
            await template.open()
        return {name: template.facts for name, template in self._templates.items()}

    async def close(self) -> None:
        await asyncio.gather(*(template.close() for template in self._templates.values()))
        await asyncio.gather(*map(self.kill, list(self._hosted)), return_exceptions=True)

    async def survey(self) -> Scan:
        hosted = dict(self._hosted)
        silent = await on_thread(lambda: [name for name, each in hosted.items() if not hosting.is_alive(each.box)])
        dead = [name for name in silent if await hosted[name].has_died()]
        return Scan(frozenset(self._hosted), frozenset(n for n in dead if self._hosted.get(n) is hosted[n]))

    async def pool_levels(self) -> dict[str, int]:
        return {name: template.pool.ready if template.pool else 0 for name, template in self._templates.items()}

    async def create(self, sandbox: str, launch: Launch) -> None:
        template = self._templates[launch.template]
        box = await template.start(launch, await self._shelf.get(launch.snapshot) if launch.snapshot else None)
        self._hosted[sandbox] = Hosted(box, template, is_fresh=launch.snapshot is None)

    async def kill(self, sandbox: str) -> list[Denial]:
        hosted = self._hosted.pop(sandbox, None)
        return await hosted.close() if hosted else []

    async def home(self, sandbox: str) -> str:
        async with self._in(sandbox) as hosted:
            return (await hosted.identity(None)).home

    async def narrow(self, sandbox: str, narrowing: Narrowing) -> None:
        async with self._in(sandbox) as hosted:
            await hosting.narrow(hosted.box, narrowing)

    async def usage(self, sandbox: str) -> Usage:
        async with self._in(sandbox) as hosted:
            return await hosting.usage(hosted.box)

    async def snapshot(self, sandbox: str, *, durable: bool, memory: bool) -> str:
        async with self._in(sandbox) as hosted:
            hosted.is_saving, hosted.saves = True, hosted.saves + 1
            try:
                snapshot = await hosted.box.snapshot(memory=memory)
            finally:
                hosted.is_saving = False
        assert hosted.template.snapshot
        return await self._shelf.put(snapshot, hosted.template.snapshot, durable=durable)

    async def forget(self, key: str) -> None:
        await self._shelf.forget(key)

    async def sweep(self, wanted: Collection[str]) -> int:
        return await self._shelf.sweep(wanted)

    async def start(self, sandbox: str, command: Command) -> tuple[int, int]:
        async with self._in(sandbox) as hosted:
            who = await hosted.identity(command.user)
            timeouts = (command.timeout, hosted.template.policy.limits.timeout)

            async def launch() -> Running:
                process = await hosting.launch(
                    hosted.box,
                    command.argv[-1] if command.is_script else command.argv,
                    env={"HOME": who.home, "USER": who.name, "LOGNAME": who.name} | command.env,
                    cwd=who.resolve(command.cwd or ""),
                    timeout=min(filter(None, timeouts), default=None),
                    pty=Pty(*command.terminal) if command.terminal else False,
                    merge_stderr=command.merge_stderr,
                    user=who.user,
                    has_input=command.has_input or bool(command.terminal),
                )
                return Running(process)

            handle = await hosted.add(launch)
            return handle, hosting.pid_of(hosted.get(handle, Running).process)

    async def output(self, sandbox: str, handle: int) -> Output | Exit:
        async with self._in(sandbox) as hosted:
            return await hosted.get(handle, Running).output()

    async def signal(self, sandbox: str, handle: int, number: int) -> None:
        async with self._in(sandbox) as hosted:
            process = hosted.get(handle, Running).process
            await (process.kill() if number == signal.SIGKILL else process.send_signal(number))

    async def resize(self, sandbox: str, handle: int, rows: int, columns: int) -> None:
        async with self._in(sandbox) as hosted:
            await hosted.get(handle, Running).process.resize(rows, columns)

    async def act(
        self, sandbox: str, action: Action, path: str, user: str | None, *, depth: int = 1, destination: str = ""
    ) -> list[Entry]:
        async with self._in(sandbox) as hosted:
            who = await hosted.identity(user)
            fields = {"path": who.resolve(path), "destination": who.resolve(destination), "depth": depth}
            async with hosted.briefly(lambda: hosting.open_action(hosted.box, action, who.user, **fields)) as channel:
                return await channel.all_entries()

    async def open_file(
        self, sandbox: str, path: str, user: str | None, *, labels: dict[str, str] | None = None
    ) -> tuple[int, str]:
        return await self._open(sandbox, "read" if labels is None else "write", path, user, labels=labels)

    async def watch(self, sandbox: str, path: str, user: str | None, *, recursive: bool) -> tuple[int, str]:
        return await self._open(sandbox, "watch", path, user, recursive=recursive)

    async def changes(self, sandbox: str, handle: int) -> list[Entry]:
        async with self._in(sandbox) as hosted:
            if entries := await hosted.get(handle, Channel).read_entries():
                return entries
            raise KidgloveError("the watch has ended")

    async def dial(self, sandbox: str, port: int) -> int:
        async with self._in(sandbox) as hosted:
            return await hosted.add_started(lambda: hosting.dial(hosted.box, port))

    async def read(self, sandbox: str, handle: int) -> bytes:
        async with self._in(sandbox) as hosted:
            return await hosted.get(handle, Channel).read()

    async def write(self, sandbox: str, handle: int, data: bytes) -> None:
        async with self._in(sandbox) as hosted:
            await hosted.any(handle).write(data)

    async def finish(self, sandbox: str, handle: int) -> None:
        async with self._in(sandbox) as hosted:
            await hosted.any(handle).finish()

    async def release(self, sandbox: str, handle: int) -> None:
        if hosted := self._hosted.get(sandbox):
            hosted.release(handle)

    async def _open(self, sandbox: str, action: str, path: str, user: str | None, **more: object) -> tuple[int, str]:
        async with self._in(sandbox) as hosted:
            who = await hosted.identity(user)
            path = who.resolve(path)
            handle = await hosted.add_started(
                lambda: hosting.open_action(hosted.box, action, who.user, path=path, **more)
            )
            return handle, path

    @asynccontextmanager
    async def _in(self, sandbox: str) -> AsyncIterator[Hosted]:
        """Whatever fails because the sandbox has ended becomes Gone."""
        hosted = self._hosted.get(sandbox)
        if hosted is None:
            raise Gone(sandbox)
        try:
            yield hosted
        except (KidgloveError, OSError) as error:
            has_died = isinstance(error, KidgloveError) and await hosted.has_died()
            if has_died or self._hosted.get(sandbox) is not hosted:
                raise Gone(sandbox) from None
            raise
