"""Commands and files. A client fetches output by asking for it, so one that stops asking only makes it wait."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from kidglove.sandbox import validation
from kidglove.sandbox.remote.transport import PIECE, Message
from kidglove.service.commands import Listener, Started
from kidglove.service.own.call import Call, Reply
from kidglove.service.problems import Problem
from kidglove.service.runner import Command, Exit, Output
from kidglove.service.sandboxes import Run
from kidglove.service.web.fields import Fields

_LONGEST_WAIT = 20  # less than the patience of a proxy in between
_LARGEST_TERMINAL = 0xFFFF
_DONE: Reply = {}, b""


@dataclass(frozen=True)
class _Command:
    started: Started
    listener: Listener

    @property
    def handle(self) -> int:
        return self.started.handle


@dataclass(frozen=True)
class _Reading:
    handle: int


@dataclass(frozen=True)
class _Writing:
    handle: int


async def start(call: Call) -> Reply:
    run, asked = await call.run_with_room(), call.asked
    script, own_env, pty = asked.text("script"), asked.variables("env"), asked.table("pty")
    command = Command(
        argv=(asked.texts("argv") or []) if script is None else ["bash", "-c", script],
        is_script=script is not None,
        user=asked.text("user"),
        env=run.held.record.env | own_env,
        cwd=asked.text("cwd"),
        timeout=validation.seconds(asked.values.get("timeout"), None),
        has_input=bool(asked.truth("has_input")),
        terminal=(*_size(pty), bool(pty.truth("stdin")), bool(pty.truth("stderr"))) if asked.has("pty") else None,
        merge_stderr=bool(asked.truth("merge_stderr")),
    )
    started, listener = await run.start(command, None, own_env)
    run.opened[started.handle] = _Command(started, listener)
    return {"handle": started.handle}, b""


async def output(call: Call) -> Reply:
    run, command = await call.opened(_Command)
    pieces: list[Output] = []
    ending: Message | None = None
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_WAIT):
            while isinstance(news := await command.listener.hear(), Output):
                pieces.append(news)
                if not command.listener.has_news:
                    break
            else:
                run.opened.pop(command.handle, None)
                if isinstance(news, Problem):
                    raise news
                ending = _ending(news)
    sizes = [{"stream": each.stream, "size": len(each.data)} for each in pieces]
    return {"pieces": sizes, "ending": ending}, b"".join(each.data for each in pieces)


def _ending(end: Exit) -> Message:
    denials = [each._asdict() for each in end.denials]
    return {"exit_code": end.code, "limit": end.limit, "duration": float(end.duration), "denials": denials}


async def send_input(call: Call) -> Reply:
    run, command = await call.opened(_Command)
    await run.runner.write(run.id, command.handle, call.data)
    return _DONE


async def end_input(call: Call) -> Reply:
    run, command = await call.opened(_Command)
    await run.runner.finish(run.id, command.handle)
    return _DONE


async def resize(call: Call) -> Reply:
    run, command = await call.opened(_Command)
    await run.runner.resize(run.id, command.handle, *_size(call.asked))
    return _DONE


async def send_signal(call: Call) -> Reply:
    run, command = await call.opened(_Command)
    await run.runner.signal(run.id, command.handle, call.asked.whole("signal", 1, signal.NSIG - 1) or signal.SIGKILL)
    return _DONE


async def abandon(call: Call) -> Reply:
    run, opened = await call.opened(object)
    assert isinstance(opened, _Command | _Reading | _Writing)
    del run.opened[opened.handle]
    if isinstance(opened, _Command):
        opened.started.leave(opened.listener)
        opened.listener.tell(Problem(502, "the command was given up"))
        with suppress(BrokenPipeError):
            await run.runner.signal(run.id, opened.handle, signal.SIGKILL)
    else:
        await run.runner.release(run.id, opened.handle)
    return _DONE


async def read(call: Call) -> Reply:
    """The answer has a handle while there may be more."""
    content = bytearray()
    async with _file(call, _Reading) as (run, file):
        while data := await run.runner.read(run.id, file.handle):
            content += data
            if len(content) >= PIECE:
                run.opened[file.handle] = file
                return {"handle": file.handle}, bytes(content)
    return {}, bytes(content)


async def write(call: Call) -> Reply:
    async with _file(call, _Writing) as (run, file):
        await run.runner.write(run.id, file.handle, call.data)
        if call.asked.truth("more"):
            run.opened[file.handle] = file
            return {"handle": file.handle}, b""
        await run.runner.finish(run.id, file.handle)
    await run.confirm()
    return _DONE


@asynccontextmanager
async def _file(call: Call, kind: type[_Reading | _Writing]) -> AsyncIterator[tuple[Run, _Reading | _Writing]]:
    """A new file or an open one, for this call alone. It is closed unless the call puts it back."""
    if call.asked.has("handle"):
        run, file = await call.opened(kind)
        del run.opened[file.handle]
    else:
        run, path, user = await call.run_with_room(), call.asked.required("path"), call.asked.text("user")
        file = kind((await run.runner.open_file(run.id, path, user, labels={} if kind is _Writing else None))[0])
    try:
        yield run, file
    finally:
        if file.handle not in run.opened:
            await run.runner.release(run.id, file.handle)


def _size(asked: Fields) -> tuple[int, int]:
    return asked.whole("rows", 0, _LARGEST_TERMINAL) or 0, asked.whole("columns", 0, _LARGEST_TERMINAL) or 0
