"""One call of a client's, and what it may reach."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from kidglove.sandbox.remote.transport import Ended, Message
from kidglove.service.config import Tenant
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Held, Run
from kidglove.service.service import Service
from kidglove.service.web.fields import Fields

_MOST_OPEN = 512

Reply = tuple[Message, bytes]
T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    service: Service
    tenant: Tenant
    asked: Fields
    data: bytes

    def held(self) -> Held:
        """The only way to a sandbox, and it finds only the tenant's own."""
        try:
            return self.service.find(self.tenant, self.asked.required("sandbox"))
        except Problem:
            raise Ended("the sandbox is no longer on the server: it was killed, or its lease ran out") from None

    async def run(self) -> Run:
        return await self.service.running(self.held())

    async def run_with_room(self) -> Run:
        run = await self.run()
        if len(run.opened) >= _MOST_OPEN:
            raise Problem(429, f"a sandbox can have {_MOST_OPEN} commands and files open: end some")
        return run

    async def opened(self, kind: type[T]) -> tuple[Run, T]:
        run = await self.run()
        found = run.opened.get(self.asked.whole("handle", 0, 1 << 62) or 0)
        if not isinstance(found, kind):
            raise Ended("the command or transfer has ended, or its sandbox was paused or reset")
        return run, found
