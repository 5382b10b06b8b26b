"""envd's `process.Process`: commands and terminals."""

import base64
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from kidglove.sandbox.results import Result
from kidglove.sandbox.rpc.messages import Ended
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Command, Listener, Output, Started
from kidglove.service.web.connect import Call, Message, Stream, or_quiet, streaming_in, streaming_out, unary
from kidglove.service.web.fields import Fields

_LARGEST_TERMINAL = 0xFFFF
_LONGEST_TAG = 1024
_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}
_LIMITS = {
    "memory": "the sandbox ran out of memory, and its largest process was killed",
    "pids": "the sandbox has reached its limit on processes",
    "disk": "the sandbox has reached its limit on disk space",
}


async def _start(call: Call, asked: Fields) -> Stream:
    process = asked.table("process")
    own_env, tag = process.variables("envs"), asked.text("tag")
    if len(tag or "") > _LONGEST_TAG:
        raise Problem(400, f"a tag can have at most {_LONGEST_TAG} characters")
    command = Command(
        argv=[process.required("cmd"), *(process.texts("args") or ())],
        user=call.user,
        env=own_env,
        tag=tag,
        cwd=process.text("cwd"),
        timeout=call.timeout or None,
        has_input=asked.truth("stdin") is not False,
        terminal=_size(asked) if asked.has("pty") else None,
    )
    try:
        started, listener = await call.run.start(command)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Problem(400, f"the cwd {error.filename} is not a folder") from None
    except ValueError as error:
        raise Problem(400, str(error)) from None
    return _stream(started, listener, None)  # The sandbox enforces the timeout.


async def _connect(call: Call, asked: Fields) -> Stream:
    started = _selected(call, asked)
    return _stream(started, started.listen(), call.timeout)


def _stream(started: Started, listener: Listener, timeout: float | None) -> Stream:
    def data(stream: str, content: bytes) -> Message:
        return {"event": {"data": {"pty" if started.command.terminal else stream: base64.b64encode(content).decode()}}}

    async def events() -> AsyncGenerator[Message, None]:
        yield {"event": {"start": {"pid": started.pid}}}
        async with aclosing(or_quiet(listener.hear, timeout)) as heard:
            async for news in heard:
                match news:
                    case None:
                        yield {"event": {"keepalive": {}}}
                    case Output():
                        yield data(news.stream, news.data)
                    case Problem():
                        raise news
                    case Result(limit="timeout"):
                        raise Problem(504, "the command ran out of time, and was killed with all that it started")
                    case Result():
                        # The SDK's exception shows only standard error, so the reasons go there too.
                        if reasons := _reasons(news):
                            yield data("stderr", "".join(f"kidglove: {each}\n" for each in reasons).encode())
                        yield {"event": {"end": _end(news.exit_code, reasons)}}
                        return

    async def leave() -> None:
        started.leave(listener)

    return events(), leave


def _reasons(end: Result) -> list[str]:
    limit = [_LIMITS[end.limit]] if end.limit in _LIMITS else []
    # A denial's fix names the operator's flags, which a tenant cannot use.
    return limit + [str(each).partition(". To allow it")[0] for each in end.denials] if end.exit_code else []


def _end(code: int, reasons: list[str]) -> Message:
    status = f"exit status {code}"
    error = {"error": "; ".join(reasons) or status} if code else {}
    return {"exitCode": code, "exited": True, "status": status, **error}


async def _list(call: Call, _: Fields) -> Message:
    def described(started: Started) -> Message:
        command = started.command
        config = {"cmd": command.argv[0], "args": command.argv[1:], "envs": command.env, "cwd": command.cwd}
        return _stated({"pid": started.pid, "tag": command.tag, "config": _stated(config)})

    return {"processes": [described(started) for started in call.run.commands if not started.was_killed]}


def _stated(fields: Message) -> Message:
    return {name: value for name, value in fields.items() if value is not None}


async def _update(call: Call, asked: Fields) -> Message:
    started = _selected(call, asked)
    if asked.has("pty"):
        rows, columns = _size(asked)
        await call.run.call("resize", ref=started.ref, rows=rows, columns=columns)
    return {}


async def _send_input(call: Call, asked: Fields) -> Message:
    await _type(call, _selected(call, asked), asked.table("input"))
    return {}


async def _stream_input(call: Call, messages: AsyncIterator[Fields]) -> None:
    started = None
    async for message in messages:
        if message.has("start"):
            started = _selected(call, message.table("start"))
        elif message.has("data"):
            if started is None:
                raise Problem(400, "the stream must first say which process it is for")
            await _type(call, started, message.table("data").table("input"))


async def _type(call: Call, started: Started, given: Fields) -> None:
    kind = "pty" if started.command.terminal else "stdin"
    if not given.has(kind) and given.values:
        raise Problem(400, f"process {started.pid} takes its input as {kind}")
    await call.run.call("write", given.data(kind), ref=started.ref)


async def _close_stdin(call: Call, asked: Fields) -> Message:
    started = _selected(call, asked)
    if started.command.terminal:
        raise Problem(400, "a terminal's input cannot be closed: send Ctrl-D")
    with suppress(BrokenPipeError, Ended):  # It has just ended.
        await call.run.call("finish", ref=started.ref)
    return {}


async def _send_signal(call: Call, asked: Fields) -> Message:
    started, wanted = _selected(call, asked), asked.values.get("signal")
    number = next((each for name, each in _SIGNALS.items() if wanted in (name, each)), None)
    if number is None:
        raise Problem(400, f"signal must be {' or '.join(_SIGNALS)}")
    with suppress(BrokenPipeError, Ended):
        await call.run.call("kill" if number == signal.SIGKILL else "signal", ref=started.ref, signal=int(number))
    if number == signal.SIGKILL:
        started.was_killed = True
    return {}


def _size(asked: Fields) -> tuple[int, int]:
    size = asked.table("pty").table("size")
    return size.whole("rows", 0, _LARGEST_TERMINAL) or 0, size.whole("cols", 0, _LARGEST_TERMINAL) or 0


def _selected(call: Call, asked: Fields) -> Started:
    selector = asked.table("process")
    pid, tag = selector.whole("pid", 0, 2**32), selector.text("tag")
    for started in reversed(call.run.commands):
        if not started.was_killed and (started.pid == pid or (tag is not None and started.command.tag == tag)):
            return started
    raise Problem(404, f"the process {tag or pid} is not running")


ROUTES = [
    ("POST", "/process.Process/Start", streaming_out(_start)),
    ("POST", "/process.Process/Connect", streaming_out(_connect)),
    ("POST", "/process.Process/List", unary(_list)),
    ("POST", "/process.Process/Update", unary(_update)),
    ("POST", "/process.Process/SendInput", unary(_send_input)),
    ("POST", "/process.Process/StreamInput", streaming_in(_stream_input)),
    ("POST", "/process.Process/CloseStdin", unary(_close_stdin)),
    ("POST", "/process.Process/SendSignal", unary(_send_signal)),
]
