"""The near end of the calls on one running sandbox."""

from __future__ import annotations

import errno
import os
import posixpath
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from kidglove.approval.questions import Access
from kidglove.core import protocol
from kidglove.errors import NodeLostError, PolicyError, SandboxError
from kidglove.sandbox import validation
from kidglove.sandbox.handle import Handle, Invocation, Shell, Traits, Tunnel
from kidglove.sandbox.process import Job
from kidglove.sandbox.results import OwnShell, Pty, Result
from kidglove.sandbox.rpc.messages import PIECE, Answer, Ended, Message, Transport, access_fields, malformed, new_ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_KINDS = {"stdout": protocol.STDOUT, "stderr": protocol.STDERR}
_KILLED_BY_RESET = 137
_MOST_SILENCES = 6  # of LONGEST_WAIT each. A command can stop the process that serves a transfer.


class RemoteHandle(Handle):
    """A subclass adds the calls on the sandbox's life, which differ from server to server."""

    def __init__(self, transport: Transport, sandbox: str) -> None:
        self.transport = transport
        self.id = sandbox
        self.variables: dict[str, str] = {}  # that this end adds to each command
        self.timeout: float | None = None  # of a command that names none, if this end has a policy
        self.resets = 0
        self.is_closed = False
        self._takeover_reason: str | None = None
        self._closers: list[Callable[[], None]] = []  # of its published ports

    def take_description(self, description: Answer) -> None:
        """It is what `Dispatcher.description` gave."""
        self._workspace = description.get("workspace", str)
        self._has_lost_memory = description.flag("has_lost_memory")
        flags = map(description.flag, ("is_confined", "has_own_network", "can_be_widened"))
        is_confined, has_own_network, can_be_widened = flags
        timeout, output_limit = description.optional("timeout", float), description.get("output_limit", int)
        self._traits = Traits(is_confined, has_own_network, can_be_widened, timeout, output_limit)

    def call(self, operation: str, data: bytes = b"", /, **fields: object) -> Answer:
        if self.is_closed:
            raise Ended("the sandbox is closed")
        return self.transport.call(operation, data, sandbox=self.id, **fields)

    def release(self, ref: int) -> None:
        with suppress(SandboxError):  # It ends with the sandbox at the latest.
            self.call("release", ref=ref)

    @contextmanager
    def opening(self) -> Iterator[int]:
        """A ref for something new, which is released if the caller fails or is interrupted."""
        ref = new_ref()
        try:
            yield ref
        except BaseException:
            self.release(ref)
            raise

    def absolute(self, path: validation.Path, what: str) -> str:
        return posixpath.join(self._workspace, os.fsdecode(validation.encoded(path, what)))

    @staticmethod
    @abstractmethod
    def refuse(what: str) -> NoReturn:
        """Raise the PolicyError for something that only a local sandbox can do."""

    def mark_closed(self) -> None:
        self.is_closed = True
        while self._closers:
            self._closers.pop()()

    @property
    def workspace(self) -> str:
        return self._workspace

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def ended(self) -> str | None:
        return "the sandbox is closed" if self.is_closed else None

    @property
    def has_lost_memory(self) -> bool:
        return self._has_lost_memory

    def invoke(
        self, command: validation.Command, cwd: validation.Path | None = None, access: Access | None = None
    ) -> Invocation:
        words = list(map(os.fsdecode, validation.argv(command)))
        what: Message = {"script": command} if isinstance(command, str) else {"argv": words}
        what |= {"is_own_shell": isinstance(command, OwnShell), "cwd": self.absolute(cwd or "", "cwd")}
        return RemoteInvocation(self, what | {"access": None if access is None else access_fields(access)})

    def open_shell(self, capacity: int) -> Shell:
        return _RemoteShell(self, capacity)

    def read_file(self, path: validation.Path, user: str | int | None = None, most: int | None = None) -> bytes:
        content = bytearray()
        with closing(self.read_pieces(path, user)) as pieces:
            for piece in pieces:
                content += piece
                if len(content) > (most or validation.MOST_READ):
                    raise OSError(errno.EFBIG, "over 1 GiB: use stream_file or download", os.fspath(path))
        return bytes(content)

    def read_pieces(self, path: validation.Path, user: str | int | None = None) -> Generator[bytes]:
        with self._opening_file(path) as (ref, whole):
            answer = self.call("read_file", ref=ref, path=whole, user=_user(user))
            is_over, silences = answer.optional("ref", int) is None, 0
            while True:
                if answer.data:
                    yield answer.data
                if is_over:
                    return
                answer = self.call("read", ref=ref)
                silences = 0 if answer.data else silences + 1
                if silences > _MOST_SILENCES:
                    raise SandboxError(f"the transfer of {os.fspath(path)!r} was cut off: it stalled")
                is_over = answer.flag("is_over")

    def write_file(self, path: validation.Path, content: bytes, user: str | int | None = None) -> None:
        if len(content) > PIECE:
            self.write_pieces(path, [content], user)
            return
        with self._opening_file(path) as (ref, whole):
            self.call("write_file", content, ref=ref, path=whole, user=_user(user), more=False)

    def write_pieces(
        self, path: validation.Path, pieces: Iterable[bytes], user: str | int | None = None, mode: int | None = None
    ) -> None:
        with self._opening_file(path) as (ref, whole):
            self.call("write_file", ref=ref, path=whole, user=_user(user), more=True)
            if mode is not None:
                self.call("act", action="change_mode", path=whole, destination="", user=_user(user), depth=1, mode=mode)
            for piece in pieces:
                self.write(ref, piece)
            self.call("finish", ref=ref)
            self.release(ref)

    def act(self, action: str, path: validation.Path, user: str | int | None = None, depth: int = 1) -> bytes:
        with self._opening_file(path) as (ref, whole):
            fields = {"action": action, "path": whole, "destination": "", "user": _user(user), "depth": depth}
            return self.call("act", ref=ref, **fields).data

    def write(self, ref: int, content: bytes) -> None:
        for start in range(0, len(content), PIECE):
            self.call("write", content[start : start + PIECE], ref=ref)

    def publish(self, port: int, host_port: int) -> int:
        """The listener is on this machine's loopback. Nothing is opened at the far end but a connection inside."""
        from kidglove.sandbox.rpc.publishing import PortForwarder

        if not self.traits.has_own_network:
            raise PolicyError(
                "only a sandbox with a network of its own can publish a port: use a back end such as native"
            )
        try:
            _RemoteTunnel(self, "dial_port", port=port).close()
        except PermissionError:
            raise SandboxError(f"port {port} leads out of the sandbox: publish another") from None
        except OSError:
            pass  # Nothing listens there yet.
        forwarder = PortForwarder(host_port, lambda: _RemoteTunnel(self, "dial_port", port=port))
        self._closers.append(forwarder.close)
        return forwarder.port

    def start_program(self, argv: Sequence[str], env: Mapping[str, str]) -> Job | Result:
        what = {"argv": list(argv), "cwd": self._workspace, "is_program": True}
        return RemoteInvocation(self, what, is_timed=False).start(env=env, interactive=True)

    def connect(self, address: str) -> Tunnel:
        try:
            return _RemoteTunnel(self, "dial_socket", address=address)
        except OSError as error:
            raise ConnectionError(error.strerror) from None

    def home_and_path(self) -> tuple[str, str]:
        answer = self.call("display_settings")
        return self.variables.get("HOME", answer.get("home", str)), self.variables.get("PATH", answer.get("path", str))

    def authorities(self) -> bytes:
        return self.call("display_settings").data

    @property
    def takeover_reason(self) -> str | None:
        return self._takeover_reason

    def lock(self, reason: str) -> None:
        self.call("lock", reason=reason)
        self._takeover_reason = reason

    def end_processes(self, spared: Sequence[int]) -> bool:
        return self.call("end_processes", spared=list(spared)).flag("is_done")

    def unlock(self) -> None:
        with suppress(Ended, NodeLostError):
            self.call("unlock")
        self._takeover_reason = None

    def log_takeover(self, *, is_over: bool) -> None:
        self.call("log_takeover", is_over=is_over)

    def diff(self) -> bytes:
        self.refuse("diff")

    def apply(self, paths: Sequence[validation.Path]) -> list[str]:
        self.refuse("apply")

    @contextmanager
    def _opening_file(self, path: validation.Path) -> Iterator[tuple[int, str]]:
        name = os.fsdecode(validation.encoded(path, "the path"))
        whole = name if validation.is_in_home(name) else self.absolute(name, "the path")  # The far end knows the home.
        try:
            with self.opening() as ref:
                yield ref, whole
        except OSError as error:
            error.filename = os.fspath(path)
            raise


class RemoteInvocation(Invocation):
    """The far end judges the command when it is started."""

    def __init__(self, sandbox: RemoteHandle, what: Mapping[str, object], *, is_timed: bool = True) -> None:
        self._sandbox, self._what = sandbox, what
        self._default_timeout = sandbox.timeout if is_timed else None
        self._job: _RemoteJob | None = None

    def start(self, **options: Any) -> Job | Result:
        sandbox, stdin, pty = self._sandbox, options.get("stdin"), options.get("pty", False)
        given, interactive = None if stdin is None else validation.data(stdin), options.get("interactive", False)
        is_fed = given is not None and len(given) > PIECE
        variables = validation.environment(options.get("env") or {})
        validation.terminal(pty)
        fields = {
            "env": sandbox.variables | {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
            "user": _user(options.get("user")),
            "timeout": validation.seconds(options.get("timeout"), self._default_timeout),
            "has_input": interactive or is_fed,
            "has_data": given is not None,
            "awaits_end": not (interactive or is_fed),
            "pty": (Pty() if pty is True else pty)._asdict() if pty else None,
            **{name: bool(options.get(name)) for name in ("merge_stderr", "setup")},
        }
        resets = sandbox.resets
        with sandbox.opening() as ref:
            first = sandbox.call("start", b"" if is_fed else given or b"", ref=ref, **self._what, **fields)
            if first.optional("number", int) is None:
                return Answer(first.get("ending", dict)).result()
            self._job = _RemoteJob(sandbox, ref, first, resets)
        if is_fed:  # on a thread, so that neither side waits for the other to read
            threading.Thread(target=self._job.feed, args=(given,), name="kidglove-input", daemon=True).start()
        return self._job

    def offer(self, result: Result) -> Access | None:
        return self._job.offer if self._job else None


class _RemoteJob(Job):
    def __init__(self, sandbox: RemoteHandle, ref: int, first: Answer, resets: int) -> None:
        self._sandbox, self._ref, self._resets = sandbox, ref, resets
        self._first: Answer | None = first
        self.number, self.pid = first.get("number", int), first.get("pid", int)
        self.output_limit = sandbox.traits.output_limit
        self.offer: Access | None = None

    @property
    def sandbox_ended(self) -> str | None:
        return self._sandbox.ended or ("the sandbox was reset" if self._resets != self._sandbox.resets else None)

    def receive(self) -> list[tuple[int, bytes]]:
        answer, self._first = self._first, None
        try:
            answer = answer or self._sandbox.call("output", ref=self._ref)
        except Ended:
            if self._resets == self._sandbox.resets:
                raise
            self._outcome, self.has_ended = Result(_KILLED_BY_RESET, b"", b"", 0.0, None, []), True
            return []
        output = [(_KINDS[stream], data) for stream, data in output_in(answer)]
        if ending := answer.table("ending"):
            self._outcome, self.offer, self.has_ended = ending.result(), ending.access("offer"), True
        return output

    def write(self, content: bytes) -> None:
        try:
            self._sandbox.write(self._ref, content)
        except Ended:
            raise BrokenPipeError("the command has ended") from None

    def end_input(self) -> None:
        with suppress(Ended, BrokenPipeError):
            self._sandbox.call("finish", ref=self._ref)

    def control(self, op: str, **fields: object) -> bool:
        try:
            return self._sandbox.call(op, ref=self._ref, **fields).flag("is_done")
        except (Ended, NodeLostError):
            return False

    def result(self, stdout: bytes, stderr: bytes, *, cut_short: bool) -> Result:
        limit = "output" if cut_short else self._outcome.limit
        return self._outcome._replace(stdout_bytes=stdout, stderr_bytes=stderr, limit=limit)

    def abandon(self) -> None:
        self._sandbox.release(self._ref)

    def feed(self, content: bytes) -> None:
        try:
            self.write(content)
            self.end_input()
        except BrokenPipeError:
            pass  # It ended without reading it all.
        except (SandboxError, OSError):
            self.abandon()  # It must not take a part of its input for the whole.


class _RemoteShell(Shell):
    """The shell itself is at the far end, from the first command on. After a reset there, it starts afresh."""

    def __init__(self, sandbox: RemoteHandle, capacity: int) -> None:
        self._sandbox, self._capacity = sandbox, capacity
        self._ref: int | None = None
        self._is_closed = False

    def run(
        self, command: str, seconds: float, most: int, access: Access | None, interruption: threading.Event
    ) -> Result:
        script = validation.script(command)
        self._check_open()
        fields = {"timeout": seconds, "most": most, "access": None if access is None else access_fields(access)}
        try:
            answer = self._sandbox.call("shell_run", script, ref=self._ref or self._open(), **fields)
            if answer.flag("is_unknown"):
                answer = self._sandbox.call("shell_run", script, ref=self._open(), **fields)
            while (ending := answer.table("ending")) is None:
                if interruption.is_set():  # perhaps before the far end had the command
                    self.wake()
                answer = self._sandbox.call("shell_result", ref=self._ref)
        except KeyboardInterrupt:
            self.wake()
            raise
        notes = answer.get("notes", str).encode(errors="replace")
        return ending.result()._replace(stdout_bytes=answer.data, stderr_bytes=notes)

    def exported(self) -> tuple[str, dict[str, str]]:
        self._check_open()
        try:
            answer = self._sandbox.call("shell_exported", ref=self._ref or self._open())
        except Ended:  # as after a reset
            answer = self._sandbox.call("shell_exported", ref=self._open())
        return answer.get("folder", str), answer.texts("variables")

    def wake(self) -> None:
        self._tell("shell_interrupt")

    def restart(self) -> None:
        self._tell("shell_restart")

    def close(self) -> None:
        self._is_closed = True
        if self._ref:
            self._sandbox.release(self._ref)

    def _open(self) -> int:
        sandbox = self._sandbox
        self._check_open()
        with sandbox.opening() as self._ref:
            fields = {"capacity": self._capacity, "cwd": sandbox.workspace, "env": sandbox.variables}
            sandbox.call("open_shell", ref=self._ref, **fields)
            self._check_open()
            return self._ref

    def _check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("the bash tool is closed")

    def _tell(self, operation: str) -> None:
        if self._ref:
            with suppress(Ended, NodeLostError):
                self._sandbox.call(operation, ref=self._ref)


class _RemoteTunnel(Tunnel):
    def __init__(self, sandbox: RemoteHandle, operation: str, **fields: object) -> None:
        self._sandbox = sandbox
        with sandbox.opening() as self._ref:
            sandbox.call(operation, ref=self._ref, **fields)

    def send(self, data: bytes) -> None:
        with _as_lost_connection():
            self._sandbox.write(self._ref, data)

    def receive(self, seconds: float) -> bytes:
        with _as_lost_connection():
            answer = self._sandbox.call("read", ref=self._ref, seconds=max(float(seconds), 0.0))
        if answer.flag("is_over") and not answer.data:
            raise ConnectionError("the connection was closed")
        return answer.data

    def hang_up(self) -> None:
        self.close()

    def close(self) -> None:
        self._sandbox.release(self._ref)


def output_in(answer: Answer) -> list[tuple[str, bytes]]:
    """Of a reply to `start` or `output`: each stream's name, and its data."""
    output, start = [], 0
    for piece in map(Answer, answer.items("pieces", dict)):
        stream, end = piece.get("stream", str), start + piece.get("size", int)
        if stream not in _KINDS or not start <= end <= len(answer.data):
            raise malformed()
        output.append((stream, answer.data[start:end]))
        start = end
    return output


def _user(user: str | int | None) -> str | None:
    return None if validation.user(user) is None else "root" if str(user) == "0" else str(user)


@contextmanager
def _as_lost_connection() -> Iterator[None]:
    try:
        yield
    except (SandboxError, OSError) as error:
        raise ConnectionError(str(error)) from None
