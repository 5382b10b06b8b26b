"""A built template's start and ready commands. No process is kept in a template, so they run in each new sandbox."""

import asyncio
from contextlib import suppress

from kidglove.errors import KidgloveError
from kidglove.sandbox.rpc.client import output_in
from kidglove.sandbox.rpc.messages import Answer
from kidglove.service.builds.definition import SHELL
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Run
from kidglove.text import printable

_TIME_TO_BE_READY = 50  # less than the SDK's timeout
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_LAST_OF_OUTPUT = 800


class _Script:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._output = b""
        self.exit_code: int | None = None

    async def start(self, script: str, timeout: float | None = None) -> Answer:
        record = self._run.managed.record
        env = record.env | {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": record.id}
        return await self._run.call("start", argv=[*SHELL, script], cwd=None, env=env, user=None, timeout=timeout)

    async def follow(self, answer: Answer) -> None:
        ref = answer.get("ref", int)
        with suppress(KidgloveError, OSError):  # The sandbox has ended, which its next call says.
            while True:
                self._output = b"".join([self._output, *(data for _, data in output_in(answer))])[-_LAST_OF_OUTPUT:]
                if ending := answer.table("ending"):
                    self.exit_code = ending.result().exit_code
                    return
                answer = await self._run.call("output", ref=ref)

    def failure(self, what: str) -> Problem:
        lines = map(printable, self._output.decode(errors="replace").splitlines())
        return Problem(400, "\n".join([f"the template's {what}", *lines]))


async def start_up(run: Run) -> None:
    defaults, server, probe = run.managed.record.defaults, _Script(run), _Script(run)
    if defaults.start:
        run.spawn(server.follow(await server.start(defaults.start)))
    pause = _FIRST_PAUSE
    try:
        async with asyncio.timeout(_TIME_TO_BE_READY):
            while defaults.ready and probe.exit_code != 0 and not (server.exit_code or run.managed.is_gone):
                if probe.exit_code:
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                await probe.follow(await probe.start(defaults.ready, _TIME_TO_BE_READY))
    except TimeoutError:
        raise probe.failure(f"ready command did not succeed within {_TIME_TO_BE_READY} seconds") from None
    if server.exit_code:
        raise server.failure(f"start command ended with exit code {server.exit_code}")
