"""One running sandbox, with its open handles and its users."""

from __future__ import annotations

import asyncio
import errno
import itertools
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from kidglove import AsyncProcess, AsyncSandbox, Denial, SandboxError
from kidglove.sandbox import hosting
from kidglove.sandbox.local.streams import Channel
from kidglove.service.local.templates import USER, Prepared
from kidglove.service.runner import Exit, NoSuchUser, Output, TooManyHandles

MOST_HANDLES = 512
_next_handle = itertools.count(1).__next__

T = TypeVar("T")


@dataclass(frozen=True)
class Identity:
    user: str | None  # as the sandbox's own calls take it
    name: str
    home: str

    def resolve(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = path[1:].lstrip("/")
        return "/" + posixpath.normpath(posixpath.join(self.home, path)).lstrip("/")


class Running:
    """A command."""

    def __init__(self, process: AsyncProcess) -> None:
        self.process = process
        self._pieces = process.output()
        self._writing = asyncio.Lock()  # A write that waits takes a thread, so only one may.

    async def output(self) -> Output | Exit:
        if piece := await anext(self._pieces, None):
            return Output(*piece)
        result = self.process.poll() or await self.process.wait()
        return Exit(result.exit_code, result.limit, result.denials, result.duration)

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await self.process.write(data)

    async def finish(self) -> None:
        async with self._writing:
            await self.process.close_stdin()

    def close(self) -> None:
        """It runs on, or has ended."""


class Hosted:
    def __init__(self, box: AsyncSandbox, template: Prepared, *, is_fresh: bool) -> None:
        self.box = box
        self.template = template
        self._handles: dict[int, Running | Channel] = {}
        self._opening = 0
        self._has_templates_accounts = is_fresh  # until anyone but `user` acts, who might change them
        self.is_saving = False
        self.saves = 0
        self._homes = {USER: template.home or box.workspace, "root": "/root" if template.home else box.workspace}

    async def has_died(self) -> bool:
        """To save memory, a back end may end the sandbox and restore it. That is no death."""
        saves = self.saves
        if self.is_saving or await hosting.on_thread(lambda: hosting.is_alive(self.box)):
            return False
        return saves == self.saves

    async def identity(self, user: str | None) -> Identity:
        name, has_users = user or USER, self.template.facts.has_users
        self._has_templates_accounts &= name == USER
        if has_users and self._has_templates_accounts:
            return Identity(self.template.user, name, self._homes[name])
        if name not in self._homes:
            if not has_users:
                raise NoSuchUser("this server's sandboxes have one user id: ask for `user` or `root`")
            try:
                home = await hosting.home_of(self.box, name)
            except SandboxError as error:
                raise NoSuchUser(str(error)) from None
            return Identity(name, name, home)
        return Identity(name if has_users else None, name, self._homes[name])

    async def add(self, opening: Callable[[], Awaitable[Running | Channel]]) -> int:
        if len(self._handles) + self._opening >= MOST_HANDLES:
            raise TooManyHandles(f"a sandbox can have {MOST_HANDLES} commands, files, watches and connections open")
        self._opening += 1
        try:
            opened = await opening()
        finally:
            self._opening -= 1
        self._handles[handle := _next_handle()] = opened
        return handle

    async def add_started(self, opening: Callable[[], Awaitable[Channel]]) -> int:
        handle = await self.add(opening)
        try:
            await self.get(handle, Channel).await_start()
        except BaseException:
            self.release(handle)
            raise
        return handle

    @asynccontextmanager
    async def briefly(self, opening: Callable[[], Awaitable[Channel]]) -> AsyncIterator[Channel]:
        handle = await self.add(opening)
        try:
            yield self.get(handle, Channel)
        finally:
            self.release(handle)

    def any(self, handle: int) -> Running | Channel:
        if handle not in self._handles:
            raise BrokenPipeError(errno.EPIPE, "it has ended")
        return self._handles[handle]

    def get(self, handle: int, kind: type[T]) -> T:
        found = self.any(handle)
        assert isinstance(found, kind)
        return found

    def release(self, handle: int) -> None:
        if opened := self._handles.pop(handle, None):
            opened.close()

    async def close(self) -> list[Denial]:
        try:
            return await self.box.close()
        finally:
            for handle in list(self._handles):
                self.release(handle)
