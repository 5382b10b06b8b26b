"""One client's connection, as the daemon serves it."""

from __future__ import annotations

import os
import threading

from kidglove.approval.questions import COMMAND, Access, Answer
from kidglove.core.posix import socket
from kidglove.errors import KidgloveError, SandboxError
from kidglove.sandbox.local.invocation import access_after
from kidglove.sandbox.named.reach import refusal
from kidglove.sandbox.results import OwnShell, Pty

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.approval.questions import Question
    from kidglove.sandbox.named.channel import Channel, Message
    from kidglove.sandbox.named.daemon import Daemon
    from kidglove.sandbox.named.tickets import Ticket
    from kidglove.sandbox.process import Process

_CHUNK = 1 << 16
_CONTROLS = ("signal", "resize", "kill", "close_stdin")  # These get no reply.


class Visit:
    def __init__(self, daemon: Daemon, channel: Channel) -> None:
        self.is_running = False
        self._daemon = daemon
        self._channel = channel
        self._process: Process | None = None
        self._input_ended = threading.Event()

    def serve(self) -> None:
        """Until the client hangs up, which raises EOFError or OSError."""
        try:
            self._channel.send("facts", **self._daemon.facts())
            while True:
                request = self._channel.receive()
                if request["op"] in _CONTROLS:
                    self._control(request)
                    continue
                try:
                    self._carry_out(request)
                except Exception as error:
                    self._daemon.note_failure()
                    self._channel.send_error(error)
                self._daemon.note_use()
        finally:
            if self.is_running:
                self._daemon.note_use()
                self._control({"op": "kill"})
            self._input_ended.set()
            self._channel.close()

    def _carry_out(self, request: Message) -> None:
        daemon, reply = self._daemon, self._channel.send
        match request["op"]:
            case "start":
                self._start(request)
            case "keep":
                daemon.idle = request["idle"] or daemon.idle
                reply("done")
            case "publish":
                reply("done", bound=daemon.publish(request["port"], request["host_port"]))
            case "stop":
                reply("done", denials=[each._asdict() for each in daemon.close()])
            case "refusal":
                denial = refusal(daemon.box, request["path"], request["use"])
                reply("done", denial=denial and denial._asdict())
            case "folder":
                reply("done", folder=daemon.tickets.folder(request["base"]))
            case "ticket":
                reply("done", ticket=daemon.tickets.issue(**request["terms"]))
            case _:
                raise SandboxError("this sandbox's daemon is from another version of kidglove: kill it")

    def _control(self, request: Message) -> None:
        if self._process is None:
            return
        try:
            match request["op"]:
                case "signal":
                    self._process.send_signal(request["number"])
                case "resize":
                    self._process.resize(request["rows"], request["columns"])
                case "kill":
                    self._process.kill()
                case "close_stdin":
                    self._input_ended.set()
        except KidgloveError:
            pass  # The sandbox has ended, which `_follow` reports.

    def _start(self, request: Message) -> None:
        descriptors, self._channel.descriptors = self._channel.descriptors, []
        try:
            if len(descriptors) != 1 + len(request["sinks"]):
                raise SandboxError("too many commands are running to start another: end some")
            self._process = self._launch(request, dict(zip(request["sinks"], descriptors[1:], strict=True)))
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        self.is_running = True
        self._input_ended = threading.Event()
        fed = socket.socket(fileno=descriptors[0])
        feeder = threading.Thread(target=_feed, args=(self._process, fed, self._input_ended), daemon=True)
        feeder.start()
        try:
            self._channel.send("started", was_refused=self._process._was_refused)
        finally:
            threading.Thread(target=self._follow, args=(self._process, request, descriptors[1:]), daemon=True).start()

    def _launch(self, request: Message, sinks: dict[str, int]) -> Process:
        daemon = self._daemon
        ticket = None if request["ticket"] is None else daemon.tickets.redeem(request["ticket"])
        daemon.asker.ask = (lambda question: self._ask_for(ticket, question)) if ticket else self._ask_client
        command = OwnShell(request["command"]) if request["is_own_shell"] else request["command"]
        try:
            return daemon.box.start(
                ticket.command if ticket else command,
                cwd=ticket.folder if ticket else None,
                env=daemon.tickets.prepare(ticket) if ticket else None,
                pty=Pty(**request["pty"]) if isinstance(request["pty"], dict) else request["pty"],
                merge_stderr=request["merge_stderr"],
                stdout=sinks.get("stdout"),
                stderr=sinks.get("stderr"),
                setup=request["setup"],
                access=_access_of(request),
            )
        finally:
            daemon.asker.ask = None

    def _follow(self, process: Process, request: Message, sinks: list[int]) -> None:
        try:
            try:
                result = process.wait()
            finally:
                self._daemon.note_use()
                self._input_ended.set()
                self.is_running = False
                for descriptor in sinks:
                    os.close(descriptor)
            fields = result._asdict() | {"denials": [each._asdict() for each in result.denials]}
            may_retry = request["ticket"] is None and not request["is_own_shell"]
            offer = access_after(result, self._daemon.box, _access_of(request)) if may_retry else None
            self._channel.send("ended", result=fields, offer=offer and offer._asdict())
        except Exception as error:
            self._daemon.note_failure()
            try:
                self._channel.send_error(error)
            except OSError:
                pass  # The client has gone.

    def _ask_client(self, question: Question) -> Answer | bool | None:
        try:
            self._channel.send("question", question=question._asdict())
            answer = self._channel.receive().get("answer")
        except (EOFError, OSError):
            return None
        return Answer(**answer) if isinstance(answer, dict) else answer is True

    def _ask_for(self, ticket: Ticket, question: Question) -> Answer | bool | None:
        """The terminal is the agent's, so the client cannot ask."""
        from kidglove.approval.approval_socket import ApprovalSocket

        if question.kind == COMMAND and ticket.is_approved:
            return True
        return ApprovalSocket(self._daemon.box.workspace)(question)


def _access_of(request: Message) -> Access | None:
    return Access(**request["access"]) if request["access"] else None


def _feed(process: Process, fed: socket.socket, input_ended: threading.Event) -> None:
    try:
        while data := fed.recv(_CHUNK):
            process.write(data)
        # A killed client's stream ends too, and its command must not take half its input for the whole.
        input_ended.wait()
        process.close_stdin()
    except (OSError, KidgloveError):
        pass  # The command has ended.
    finally:
        fed.close()
