"""A named sandbox and its commands, from another process. They stand in for `Sandbox` and `Process`."""

from __future__ import annotations

import os
import threading

from kidglove.core.posix import socket
from kidglove.errors import KidgloveError, SandboxError
from kidglove.sandbox.named import registry
from kidglove.sandbox.named.channel import VERSION
from kidglove.sandbox.results import Denial, OwnShell, Pty, Result
from kidglove.sandbox.sink import Sink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.approval.questions import Access, Answer, Question
    from kidglove.sandbox.named.channel import Channel, Message

    Ask = Callable[[Question], Answer | bool | None]

_CHUNK = 1 << 18


class NamedSandbox:
    """One connection, which runs one command at a time. The sandbox does not expire while it is open."""

    def __init__(self, name: str, channel: Channel, timeout: float | None = None) -> None:
        """Raises EOFError if the daemon was on its way out."""
        self.name = name
        self.approver: Ask | None = None
        self.ticket: str | None = None  # With one, what starts is the command that it was issued for.
        self.offer: Access | None = None  # what the last command lacked, under a policy that asks on failure
        self._channel = channel
        try:
            self.facts = channel.receive(timeout)
        except TimeoutError:
            raise SandboxError(
                f"{name} does not answer: it is still starting, or process {channel.peer()[0]} is stopped"
            ) from None
        if self.facts["version"] != VERSION:
            raise SandboxError(f"another version of kidglove started {name}: end process {channel.peer()[0]}")
        self.workspace: str = self.facts["workspace"]

    @classmethod
    def find(cls, name: str, timeout: float | None = None) -> NamedSandbox | None:
        channel = registry.connect(name)
        if channel is None:
            return None
        try:
            return cls(name, channel, timeout)
        except EOFError:
            channel.close()
            return None

    @classmethod
    def open(cls, name: str, timeout: float | None = None) -> NamedSandbox:
        if box := cls.find(name, timeout):
            return box
        if stale := registry.Claim.take(name):
            stale.give_up()
        raise KidgloveError(
            f"no sandbox named {name} is running: see `kidglove ps`, or start it with `kidglove run --name {name}`"
        )

    def start(
        self,
        command: str | list[str],
        *,
        pty: bool | Pty = False,
        merge_stderr: bool = False,
        stdout: int | None = None,
        stderr: int | None = None,
        setup: bool = False,
        access: Access | None = None,
    ) -> NamedProcess:
        # The daemon gets pipes rather than our descriptors, so that nothing of it stays stuck on them once we die.
        targets = {name: target for name, target in (("stdout", stdout), ("stderr", stderr)) if target is not None}
        pipes = {name: os.pipe() for name in targets}
        feed, fed = socket.socketpair()
        try:
            started = self.call(
                "start",
                fed.fileno(),
                *(writer for _, writer in pipes.values()),
                command=command if isinstance(command, str) else list(command),
                is_own_shell=isinstance(command, OwnShell),
                access=access and access._asdict(),
                pty=pty._asdict() if isinstance(pty, Pty) else pty,
                merge_stderr=merge_stderr,
                sinks=list(targets),
                setup=setup,
                ticket=self.ticket,
            )
        except BaseException:
            feed.close()
            for reader, _ in pipes.values():
                os.close(reader)
            raise
        finally:
            fed.close()
            for _, writer in pipes.values():
                os.close(writer)
        outputs = {name: (pipes[name][0], targets[name]) for name in targets}
        return NamedProcess(self, feed, outputs, was_refused=started["was_refused"])

    def publish(self, port: int, host_port: int) -> int:
        return int(self.call("publish", port=port, host_port=host_port)["bound"])

    def stop(self) -> list[Denial]:
        """End the sandbox. Returns the denials that no result has reported."""
        return [Denial(**each) for each in self.call("stop")["denials"]]

    def close(self) -> None:
        """Hang up, which ends a command that is still running. The sandbox goes on."""
        self._channel.close()

    def call(self, op: str, *descriptors: int, **fields: object) -> Message:
        self.tell(op, *descriptors, **fields)
        return self.listen()

    def tell(self, op: str, *descriptors: int, **fields: object) -> None:
        try:
            self._channel.send(op, *descriptors, **fields)
        except ConnectionError:
            pass  # `listen` will find it closed.

    def listen(self) -> Message:
        try:
            while (message := self._channel.receive())["op"] == "question":
                self._answer(message["question"])
        except EOFError:
            raise SandboxError(f"the sandbox {self.name} has ended") from None
        return message

    def _answer(self, fields: Message) -> None:
        from kidglove.approval.questions import Answer, Question

        answer = self.approver(Question(**fields)) if self.approver else None
        self.tell("answer", answer=answer._asdict() if isinstance(answer, Answer) else answer is True)


class NamedProcess:
    def __init__(
        self, box: NamedSandbox, feed: socket.socket, outputs: dict[str, tuple[int, int]], *, was_refused: bool
    ) -> None:
        self._was_refused = was_refused
        self._box = box
        self._feed = feed
        self._failure: OSError | None = None
        self._controlling = threading.Lock()
        self._has_ended = False
        self._pumps = [
            threading.Thread(target=self._pump, args=(name, *ends), daemon=True) for name, ends in outputs.items()
        ]
        for pump in self._pumps:
            pump.start()

    def write(self, data: bytes) -> None:
        self._feed.sendall(data, socket.MSG_NOSIGNAL)

    def close_stdin(self) -> None:
        self._control("close_stdin")
        self._feed.shutdown(socket.SHUT_WR)

    def resize(self, rows: int, columns: int) -> None:
        self._control("resize", rows=rows, columns=columns)

    def send_signal(self, number: int) -> None:
        self._control("signal", number=int(number))

    def kill(self) -> None:
        self._control("kill")

    def wait(self) -> Result:
        """Call it once."""
        try:
            ending = self._box.listen()
        finally:
            with self._controlling:
                self._has_ended = True
            for pump in self._pumps:
                pump.join()
        if self._failure:
            raise self._failure
        self._box.offer = ending["offer"] and _access(ending["offer"])
        fields = ending["result"]
        return Result(**fields | {"denials": [Denial(**each) for each in fields["denials"]]})

    def _control(self, op: str, **fields: int) -> None:
        """A late one would be taken for the next command's, or for the answer to a question."""
        with self._controlling:
            if not self._has_ended:
                self._box.tell(op, **fields)

    def _pump(self, name: str, source: int, target: int) -> None:
        try:
            sink = Sink(target)
            while data := os.read(source, _CHUNK):
                sink.write(data)
        except BrokenPipeError:
            pass  # Closing our end passes that on to the command.
        except OSError as error:
            self._failure = OSError(error.errno, f"cannot write the command's {name}: {error.strerror}")
            self.kill()
        finally:
            os.close(source)


def _access(fields: Message) -> Access:
    from kidglove.approval.questions import Access

    return Access(**fields)
