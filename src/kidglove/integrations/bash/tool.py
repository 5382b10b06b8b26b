"""A persistent shell for a model, and its calls in the shapes of the Anthropic and OpenAI APIs. No SDK is imported."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, overload

from kidglove.approval.questions import Access
from kidglove.errors import PolicyError
from kidglove.integrations.bash import tool_schema, wording
from kidglove.integrations.bash.terminal import Terminal
from kidglove.policy.units import parse_duration
from kidglove.sandbox.asynchronous import AsyncSandbox, sandbox_in
from kidglove.sandbox.results import Result
from kidglove.sandbox.sandbox import Sandbox, handle_of
from kidglove.sandbox.threads import on_thread, start_thread
from kidglove.text import printable

_BAD_USAGE = 2  # as bash's own builtins have it
_MOST_COMMANDS = 100
_LONGEST_NAME = 64
_INTERRUPT_AGAIN = 0.1  # seconds. The first may come before the command has begun.
T = TypeVar("T")


class BashTool:
    """One bash in a sandbox, whose folder, variables, functions and jobs carry over from command to command.

    Safe to share between threads: commands take turns. Closing it ends its processes, and leaves the sandbox open.
    Given an AsyncSandbox, it makes an AsyncBashTool.
    """

    @overload
    def __new__(cls, sandbox: Sandbox, **options: Any) -> Self: ...

    @overload
    def __new__(cls, sandbox: AsyncSandbox, **options: Any) -> AsyncBashTool: ...  # type: ignore[misc]

    def __new__(cls, sandbox: Sandbox | AsyncSandbox, **options: Any) -> Self | AsyncBashTool:  # type: ignore[misc]
        return super().__new__(cls) if isinstance(sandbox, Sandbox) else AsyncBashTool(sandbox, **options)

    def __init__(self, sandbox: Sandbox, *, timeout: float | str = 120, max_output: int = 30_000) -> None:
        if type(max_output) is not int or max_output <= 0:
            raise ValueError("max_output is a whole number of bytes, more than zero")
        traits = handle_of(sandbox).traits
        self._sandbox = sandbox  # which would close if it were collected
        self._ceiling = traits.timeout or float("inf")
        self._timeout = self._seconds(timeout)
        self._max_output = min(max_output, traits.output_limit)
        self._is_confined, self._may_ask = traits.is_confined, traits.can_be_widened
        self._shell = handle_of(sandbox).open_shell(self._max_output)
        self._terminal: Terminal | None = None
        self._lock = threading.Lock()
        self._interruption = threading.Event()  # of the call whose turn it is, or last was

    def run(
        self,
        command: str,
        timeout: float | str | None = None,
        access: Access | None = None,
        *,
        input: str | None = None,
    ) -> Result:
        """`stdout` has both of the command's streams, in order and cut in the middle. `stderr` has news of the shell.

        A timeout ends the command's processes, and keeps the shell and its earlier jobs. With `input`, the command runs
        on a terminal, and this is then as `send`.
        """
        if input is None:
            return self._run(command, timeout, access)
        if access is not None:  # The shell's variables are the sandbox's own words, and must not get more rights.
            raise ValueError("a command with `input` cannot ask for access: ask in a call of its own first")
        return self._type(input, timeout, command)

    def send(self, input: str, timeout: float | str | None = None) -> Result:
        """Type to the program on the terminal, and return what it shows until it ends, prompts or falls silent.

        Its exit code is 0 while it runs. The timeout only ends the wait.
        """
        return self._type(input, timeout, None)

    @property
    def is_waiting(self) -> bool:
        """Whether the last `send`, or `run` with input, left a program running on the terminal."""
        return self._terminal is not None

    def interrupt(self) -> None:
        """End the command that another thread is running, as a timeout would, with the exit code 130."""
        self._interruption.set()
        self._shell.wake()

    def restart(self) -> None:
        """End the shell and its jobs. The next command starts afresh in the workspace."""
        with self._lock:
            self._end_terminal()
            self._shell.restart()

    def describe(self, result: Result) -> str:
        """The text for a model: output, status, limits, refusals and what to do instead."""
        return wording.describe(result, may_ask=self._may_ask)

    def definition(self, api: str) -> dict[str, Any]:
        """The entry for `tools`. `api` is "anthropic", "openai" (Responses) or "openai-chat"."""
        about = wording.about(self._timeout, self._max_output, is_confined=self._is_confined, may_ask=self._may_ask)
        return tool_schema.definition(api, about, may_ask=self._may_ask)

    def call(self, tool_call: object) -> dict[str, Any]:
        """Carry out a model's call, given as an SDK object or a dict, and return what to send back."""
        return _answer(self, tool_call)

    def close(self) -> None:
        """Also ends a command that another thread is running."""
        self._shell.close()
        self._end_terminal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _seconds(self, timeout: float | str) -> float:
        try:
            seconds = parse_duration(timeout)
        except ValueError as error:
            raise ValueError(f"timeout: {error}") from None
        if not seconds:
            raise ValueError("timeout: it must be more than zero")
        return min(seconds, self._ceiling)

    def _type(self, text: str, timeout: float | str | None, command: str | None) -> Result:
        if not isinstance(text, str):
            raise TypeError(f"input must be a string, not {type(text).__name__}")
        seconds = None if timeout is None else self._seconds(timeout)
        with self._lock:
            self._interruption = interruption = threading.Event()
            notes = []
            if command is not None:
                notes += [wording.REPLACED_PROGRAM] * self._end_terminal()
                self._terminal = Terminal(handle_of(self._sandbox), command, *self._shell.exported(), self._max_output)
            if (terminal := self._terminal) is None:
                raise ValueError("no program is waiting for input: start one, with both `command` and `input`")
            result = terminal.exchange(text, seconds or self._timeout, interruption, is_patient=seconds is not None)
            if terminal.has_ended:
                self._terminal = None
            notes += [wording.STILL_RUNNING] * self.is_waiting
        return result._replace(stderr_bytes="".join(f"{note}\n" for note in notes).encode())

    def _end_terminal(self) -> bool:
        terminal, self._terminal = self._terminal, None
        if terminal:
            terminal.close()
        return terminal is not None

    def _run(
        self,
        command: str,
        timeout: float | str | None,
        access: Access | None,
        most: int | None = None,
        interruption: threading.Event | None = None,
    ) -> Result:
        """A caller that sets its own `interruption` before it calls `interrupt` cannot be too early."""
        seconds = self._timeout if timeout is None else self._seconds(timeout)
        with self._lock:
            self._interruption = interruption or threading.Event()
            result = self._shell.run(command, seconds, most or self._max_output, access, self._interruption)
        if result.limit != "timeout":
            return result
        note = wording.timed_out(seconds, is_ceiling=seconds >= self._ceiling)
        return result._replace(stderr_bytes=result.stderr_bytes + f"{note}\n".encode())


class AsyncBashTool:
    """`BashTool`, with coroutines. Cancelling a call ends its command, and keeps the shell."""

    def __init__(self, sandbox: AsyncSandbox, *, timeout: float | str = 120, max_output: int = 30_000) -> None:
        if not isinstance(sandbox, AsyncSandbox):
            raise TypeError(f"the bash tool takes a Sandbox, or here an AsyncSandbox, not {type(sandbox).__name__}")
        self._tool = BashTool(sandbox_in(sandbox), timeout=timeout, max_output=max_output)
        self._turn = asyncio.Lock()  # so that a call that is cancelled while it waits interrupts no other

    async def run(
        self,
        command: str,
        timeout: float | str | None = None,
        access: Access | None = None,
        *,
        input: str | None = None,
    ) -> Result:
        return await self._in_turn(lambda: self._tool.run(command, timeout, access, input=input))

    async def send(self, input: str, timeout: float | str | None = None) -> Result:
        return await self._in_turn(lambda: self._tool.send(input, timeout))

    @property
    def is_waiting(self) -> bool:
        return self._tool.is_waiting

    async def interrupt(self) -> None:
        await on_thread(self._tool.interrupt)

    async def restart(self) -> None:
        await self._in_turn(self._tool.restart)

    def describe(self, result: Result) -> str:
        return self._tool.describe(result)

    def definition(self, api: str) -> dict[str, Any]:
        return self._tool.definition(api)

    async def call(self, tool_call: object) -> dict[str, Any]:
        return await self._in_turn(lambda: self._tool.call(tool_call))

    async def close(self) -> None:
        await on_thread(self._tool.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_turn(self, work: Callable[[], T]) -> T:
        async with self._turn:
            running = asyncio.wrap_future(start_thread(work))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                while not running.done():
                    await self.interrupt()
                    await asyncio.wait([running], timeout=_INTERRUPT_AGAIN)
                running.exception()  # which nobody will come to fetch
                raise


def _answer(tool: BashTool, call: object) -> dict[str, Any]:
    """What a model can get wrong goes back to it. What only the caller can get wrong is raised."""
    kind = _field(call, "type")
    if kind == "tool_use":
        identity = _identity(call, "id")
        text, is_error = _perform(tool, _field(call, "name"), _field(call, "input"))
        return {"type": "tool_result", "tool_use_id": identity, "content": text, "is_error": is_error}
    if kind == "function_call":
        identity = _identity(call, "call_id")
        text, _ = _perform(tool, _field(call, "name"), _field(call, "arguments"))
        return {"type": "function_call_output", "call_id": identity, "output": text}
    if kind == "function":
        identity, function = _identity(call, "id"), _field(call, "function")
        text, _ = _perform(tool, _field(function, "name"), _field(function, "arguments"))
        return {"role": "tool", "tool_call_id": identity, "content": text}
    if kind == "shell_call":
        return {"type": "shell_call_output", "call_id": _identity(call, "call_id"), **_shell_call(tool, call)}
    raise ValueError("expected one tool call, whose type is tool_use, function_call, function or shell_call")


def _field(source: object, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def _identity(call: object, name: str) -> str:
    identity = _field(call, name)
    if not isinstance(identity, str):
        raise ValueError(f"the tool call has no {name}: pass it as the API gave it")
    return identity


def _perform(tool: BashTool, name: object, given: object) -> tuple[str, bool]:
    """The text, and whether the call failed. A command that ran to its end did not, whatever its status."""
    try:
        if name != tool_schema.NAME:
            shown = printable(str(name)[:_LONGEST_NAME])
            raise ValueError(f"there is no tool `{shown}`: this one is `{tool_schema.NAME}`")
        arguments = tool_schema.parse(given)
        if arguments.timeout is not None:
            tool._seconds(arguments.timeout)  # before a restart can have any effect
        lines = []
        if arguments.restart:
            tool.restart()
            lines.append(f"[{wording.RESTARTED}]")
            if not arguments.command:
                return lines[0], False
        if arguments.input is not None and not arguments.command:
            result = tool.send(arguments.input, arguments.timeout)
        else:
            result = tool.run(arguments.command or "", arguments.timeout, arguments.access, input=arguments.input)
    except (ValueError, PolicyError) as error:
        return _complaint(error), True
    was_stopped = result.limit is not None or any(denial.kind == "command" for denial in result.denials)
    return "\n".join([*lines, tool.describe(result)]), was_stopped


def _shell_call(tool: BashTool, call: object) -> dict[str, Any]:
    action = _field(call, "action")
    commands, milliseconds, most = (_field(action, name) for name in ("commands", "timeout_ms", "max_output_length"))
    try:
        if not isinstance(commands, list) or not commands or not all(isinstance(each, str) for each in commands):
            raise ValueError("`commands` must be a list of strings")
        if len(commands) > _MOST_COMMANDS:
            raise ValueError(f"one call takes at most {_MOST_COMMANDS} commands")
        for name, value in (("timeout_ms", milliseconds), ("max_output_length", most)):
            if value is not None and not (type(value) is int and 0 < value < 2**53):
                raise ValueError(f"`{name}` must be a whole number, more than zero")
    except ValueError as error:
        return {"output": [_failed(error)]}
    output = [_shell_command(tool, each, milliseconds and milliseconds / 1000, most) for each in commands]
    return {"output": output} | ({"max_output_length": most} if most else {})


def _shell_command(tool: BashTool, command: str, timeout: float | None, most: int | None) -> dict[str, Any]:
    try:
        result = tool._run(command, timeout, None, most)
    except ValueError as error:
        return _failed(error)
    outcome = {"type": "timeout"} if result.limit == "timeout" else {"type": "exit", "exit_code": result.exit_code}
    remarks = wording.remarks(result, may_ask=False)  # This shape has no field to ask with.
    return {"stdout": wording.plain(result.stdout), "stderr": "\n".join(remarks), "outcome": outcome}


def _failed(error: ValueError) -> dict[str, Any]:
    return {"stdout": "", "stderr": _complaint(error), "outcome": {"type": "exit", "exit_code": _BAD_USAGE}}


def _complaint(error: Exception) -> str:
    return f"[Nothing was run: {error}]"
