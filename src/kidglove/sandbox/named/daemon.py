"""The detached process that runs a named sandbox."""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from kidglove.approval.approval_socket import ApprovalSocket
from kidglove.approval.questions import COMMAND, Answer, Question
from kidglove.core.posix import close_from
from kidglove.policy.model import Policy
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.local.invocation import LocalInvocation
from kidglove.sandbox.named import path_checks, starting
from kidglove.sandbox.named.directory import Claim, peer_of
from kidglove.sandbox.named.handle import VERSION
from kidglove.sandbox.named.tickets import Ticket, Tickets
from kidglove.sandbox.results import Denial
from kidglove.sandbox.rpc.dispatcher import Dispatcher
from kidglove.sandbox.rpc.messages import PIECE, Call, Message, Reply, failure, listed, unpacked
from kidglove.sandbox.rpc.opened import OpenCommand
from kidglove.sandbox.rpc.over_socket import HEADER, head, read_frame, sizes_in
from kidglove.sandbox.threads import on_thread, wait_for_event

_LONGEST_NAP = 2.0  # between looks at whether the name's files are still there
_FAREWELL = 2.0  # for clients to hear how their commands ended


def main(name: str) -> NoReturn:
    # A descriptor that the first client inherited would keep its caller waiting for as long as we live.
    close_from(starting.LISTENER + 1)
    for descriptor in (starting.STARTER, starting.LOCK, starting.LISTENER):
        os.set_inheritable(descriptor, False)
    os.chdir("/")
    claim, starter = Claim(name, starting.LOCK), socket.socket(fileno=starting.STARTER)
    try:
        # Only the process that spawned us has the other end of this socket. No later call is ever unpickled.
        line, policy = read_frame(starter)
        request = unpacked(line)[0]
        daemon = Daemon(claim, request["workspace"], pickle.loads(policy), request["digest"])
    except Exception as error:
        claim.give_up()
        starter.sendall(head(failure(error)))
    else:
        asyncio.new_event_loop().run_until_complete(daemon.serve(starter, socket.socket(fileno=starting.LISTENER)))
    os._exit(0)


class Daemon:
    def __init__(self, claim: Claim, workspace: str, policy: Policy, digest: str) -> None:
        self.idle = starting.DEFAULT_IDLE
        self.asker = threading.local()  # `.ask`, on a thread that is starting a client's command
        self._claim = claim
        self._policy, self._policy_digest = policy, digest
        self._started = time.time()
        self._last_used = time.monotonic()
        self._clients: set[_Client] = set()
        self._published: dict[tuple[int, int], int] = {}
        self._changed = asyncio.Event()
        self._lock = threading.Lock()
        self._is_ending = self._is_closed = False
        self.handle = LocalHandle.open(
            workspace, policy, keep_home=True, approver=self._ask, is_attended=True, name=claim.name
        )
        self.tickets = Tickets(self.handle)

    async def serve(self, starter: socket.socket, listener: socket.socket) -> None:
        try:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.end_soon)
            # It listens again, so that clients are told our process id.
            server = await asyncio.start_server(self._attend, sock=listener, backlog=socket.SOMAXCONN, limit=PIECE)
            first = asyncio.create_task(self._attend(*await asyncio.open_connection(sock=starter, limit=PIECE)))
            await asyncio.sleep(0)
            while not self._is_ending and self._claim.stands() and (left := self._time_left()) > 0:
                await self._await_change(min(left, _LONGEST_NAP))
            server.close()
        finally:
            await on_thread(self.close)
        deadline = time.monotonic() + _FAREWELL
        while self._clients and (left := deadline - time.monotonic()) > 0:
            await self._await_change(left)
        first.cancel()

    def facts(self) -> Message:
        running = sum(client.opened.count(OpenCommand) for client in self._clients)
        return {
            "version": VERSION,
            "digest": self._policy_digest,
            "limits": {key: value for key, value in self._policy.limits._asdict().items() if value is not None},
            "sandbox": self._policy.sandbox,
            "notices": self.handle.runtime.notices,
            "pid": os.getpid(),
            "started": self._started,
            "commands": running,
            "expires_in": None if running else max(0.0, self._last_used + self.idle - time.monotonic()),
        }

    def note_use(self) -> None:
        """A sandbox that had to be stopped gives up its name, so that the next `run` starts afresh."""
        self._last_used = time.monotonic()
        if self.handle.ended:
            self.end_soon()

    def end_soon(self) -> None:
        self._is_ending = True
        self._changed.set()

    def publish(self, port: int, host_port: int) -> int:
        """The same command line can be run again."""
        with self._lock:
            if (port, host_port) not in self._published:
                self._published[port, host_port] = self.handle.publish(port, host_port)
            return self._published[port, host_port]

    def close(self) -> list[Denial]:
        with self._lock:
            if self._is_closed:
                return []
            self._is_closed = True
            try:
                self.tickets.close()
                return self.handle.close()
            finally:
                self._claim.give_up()

    def _time_left(self) -> float:
        return _LONGEST_NAP if self._clients else self._last_used + self.idle - time.monotonic()

    async def _await_change(self, seconds: float) -> None:
        await wait_for_event(self._changed, seconds)
        self._changed.clear()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = _Client(self, writer)
        self._clients.add(client)
        try:
            if peer_of(writer.get_extra_info("socket"))[1] == os.geteuid():
                with suppress(EOFError, OSError):  # The client has gone.
                    await client.serve(reader)
        finally:
            writer.close()
            self._clients.remove(client)
            self._changed.set()

    def _ask(self, question: Question) -> Answer | bool | None:
        ask = getattr(self.asker, "ask", None) or ApprovalSocket(self.handle.workspace)
        return ask(question)


class _Client(Dispatcher):
    """One connection. Its commands are killed when it ends."""

    def __init__(self, daemon: Daemon, writer: asyncio.StreamWriter) -> None:
        super().__init__(daemon.handle, is_trusted=True)
        self._daemon, self._writer = daemon, writer
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * PIECE)
        self._loop = asyncio.get_running_loop()
        self._replying: set[asyncio.Task[None]] = set()
        self._answers: dict[int, Future[object]] = {}  # that are awaited, by the id of the call that asked
        self._has_gone = False

    async def serve(self, reader: asyncio.StreamReader) -> None:
        try:
            self._writer.write(head(self.description() | self._daemon.facts()))
            while True:
                line, data = [await reader.readexactly(size) for size in sizes_in(await reader.readexactly(HEADER))]
                fields = unpacked(line)[0]
                if fields["operation"] == "answer":
                    self._answers.pop(fields["id"]).set_result(fields["answer"])
                else:
                    self._replying.add(task := asyncio.create_task(self._reply(fields, data)))
                    task.add_done_callback(self._replying.discard)
        finally:
            self._has_gone = True
            if self.opened.count(OpenCommand):
                self._daemon.note_use()
            self.opened.release_all()
            while self._answers:
                self._answers.popitem()[1].set_result(None)

    async def perform(self, operation: str, fields: Message, data: bytes = b"") -> Reply:
        if operation in _CALLS:
            return await _CALLS[operation](self._daemon, Call(fields)), b""
        return await super().perform(operation, fields, data)

    def invoke(self, call: Call, cwd: str, options: dict[str, Any]) -> LocalInvocation:
        asker, tickets, number = self._daemon.asker, self._daemon.tickets, call.optional("ticket", str)
        try:
            if number is None:
                asker.ask = partial(self._ask_client, call.get("id", int))
                return super().invoke(call, cwd, options)
            ticket = tickets.redeem(number)
            asker.ask = partial(self._ask_for, ticket)
            options["env"] = tickets.prepare(ticket)
            invocation = self.handle.invoke(ticket.command, ticket.folder)
            invocation.may_offer = False  # The ticket is used up.
            return invocation
        finally:
            asker.ask = None

    async def _reply(self, fields: Message, data: bytes) -> None:
        reply, data = await self.answer(fields["operation"], fields, data)
        self._daemon.note_use()
        if not self._has_gone:
            self._writer.write(head(reply | {"id": fields["id"]}, data))
            self._writer.write(data)

    def _ask_client(self, number: int, question: Question) -> Answer | bool | None:
        awaited: Future[object] = Future()

        def put() -> None:
            if self._has_gone:
                awaited.set_result(None)
            else:
                self._answers[number] = awaited
                self._writer.write(head({"id": number, "question": question._asdict()}))

        self._loop.call_soon_threadsafe(put)
        answer = awaited.result()
        return Answer(**answer) if isinstance(answer, dict) else None if answer is None else answer is True

    def _ask_for(self, ticket: Ticket, question: Question) -> Answer | bool | None:
        """The terminal is the agent's, so the client cannot ask."""
        if question.kind == COMMAND and ticket.is_approved:
            return True
        return ApprovalSocket(self.handle.workspace)(question)


async def _keep(daemon: Daemon, call: Call) -> Message:
    daemon.idle = call.optional("idle", float) or daemon.idle
    return {}


async def _publish(daemon: Daemon, call: Call) -> Message:
    return {"bound": await on_thread(partial(daemon.publish, call.get("port", int), call.get("host_port", int)))}


async def _stop(daemon: Daemon, _: Call) -> Message:
    return listed(await on_thread(daemon.close))  # `note_use` then ends the daemon.


async def _check_path(daemon: Daemon, call: Call) -> Message:
    denial = await on_thread(partial(path_checks.refusal, daemon.handle, call.get("path", str), call.get("use", str)))
    return listed([denial] if denial else [])


async def _folder(daemon: Daemon, call: Call) -> Message:
    return {"folder": await on_thread(partial(daemon.tickets.folder, call.get("base", str)))}


async def _ticket(daemon: Daemon, call: Call) -> Message:
    command, folder = call.get("command", str), call.get("folder", str)
    return {
        "ticket": daemon.tickets.issue(Ticket(command, folder, call.flag("is_approved"), call.flag("keeps_folder")))
    }


# What a daemon adds to `dispatcher.CALLS`. The last three are for a hook.
_CALLS: dict[str, Callable[[Daemon, Call], Awaitable[Message]]] = {
    "keep": _keep,
    "publish": _publish,
    "stop": _stop,
    "check_path": _check_path,
    "folder": _folder,
    "ticket": _ticket,
}
