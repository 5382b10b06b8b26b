"""The detached process that owns a named sandbox."""

from __future__ import annotations

import os
import pickle
import select
import threading
import time

from kidglove.core.posix import close_from, signal, socket
from kidglove.errors import SandboxError
from kidglove.sandbox.named import starting
from kidglove.sandbox.named.channel import VERSION, Channel
from kidglove.sandbox.named.registry import Claim
from kidglove.sandbox.named.tickets import Tickets
from kidglove.sandbox.named.visit import Visit
from kidglove.sandbox.sandbox import Sandbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from kidglove.approval.questions import Answer, Question
    from kidglove.policy.model import Policy
    from kidglove.sandbox.named.channel import Message
    from kidglove.sandbox.results import Denial

_LONGEST_NAP = 2.0  # between looks at whether the name's files are still there
_FAREWELL = 2.0  # for clients to hear how their commands ended


def main(name: str) -> NoReturn:
    # A descriptor that the first client inherited would keep its caller waiting for as long as we live.
    close_from(starting.LISTENER + 1)
    for descriptor in (starting.STARTER, starting.LOCK, starting.LISTENER):
        os.set_inheritable(descriptor, False)
    os.chdir("/")
    claim, starter = Claim(name, starting.LOCK), Channel(socket.socket(fileno=starting.STARTER))
    try:
        order = starter.receive()
        daemon = Daemon(claim, order["workspace"], pickle.loads(order["policy"]), order["digest"])
    except Exception as error:
        claim.give_up()
        starter.send_error(error)
    else:
        daemon.serve(starter, socket.socket(fileno=starting.LISTENER))
    os._exit(0)


class Daemon:
    def __init__(self, claim: Claim, workspace: str, policy: Policy, digest: str) -> None:
        self.idle = starting.DEFAULT_IDLE
        self.asker = threading.local()  # `.ask`, on a thread that is starting a client's command
        self._claim = claim
        self._policy, self._digest = policy, digest
        self._started = time.time()
        self._last_used = time.monotonic()
        self._visits: set[Visit] = set()
        self._published: dict[tuple[int, int], int] = {}
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._is_ending = self._is_closed = False
        self._wake = os.eventfd(0)
        self.box = Sandbox(workspace, policy, keep_home=True, approver=self._ask)
        self.tickets = Tickets(self.box)

    def serve(self, starter: Channel, listener: socket.socket) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._end_soon())
        listener.listen(socket.SOMAXCONN)  # Again, so that clients are told our process id.
        self._welcome(starter)
        try:
            while not self._is_ending and self._claim.stands() and (left := self._time_left()) > 0:
                ready = select.select([listener.fileno(), self._wake], [], [], min(left, _LONGEST_NAP))[0]
                if self._wake in ready:
                    os.eventfd_read(self._wake)
                elif ready:
                    self._accept(listener)
        finally:
            listener.close()
            self.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._visits, _FAREWELL)

    def facts(self) -> Message:
        with self._changed:
            running = sum(visit.is_running for visit in self._visits)
        return {
            "version": VERSION,
            "workspace": self.box.workspace,
            "digest": self._digest,
            "limits": {key: value for key, value in self._policy.limits._asdict().items() if value is not None},
            "sandbox": self._policy.sandbox,
            "pid": os.getpid(),
            "started": self._started,
            "commands": running,
            "expires_in": None if running else max(0.0, self._last_used + self.idle - time.monotonic()),
        }

    def note_use(self) -> None:
        self._last_used = time.monotonic()

    def note_failure(self) -> None:
        """A sandbox that had to be stopped gives up its name, so that the next `run` starts afresh."""
        if self.box._handle.runtime.context.ended:
            self._end_soon()

    def publish(self, port: int, host_port: int) -> int:
        """The same command line can be run again."""
        with self._changed:
            if (port, host_port) not in self._published:
                self._published[port, host_port] = self.box.publish(port, host_port)
            return self._published[port, host_port]

    def close(self) -> list[Denial]:
        with self._closing:
            if self._is_closed:
                return []
            self._is_closed = True
            self._end_soon()
            try:
                self.tickets.close()
                return self.box.close()
            finally:
                self._claim.give_up()

    def _end_soon(self) -> None:
        self._is_ending = True
        os.eventfd_write(self._wake, 1)

    def _time_left(self) -> float:
        with self._changed:
            return _LONGEST_NAP if self._visits else self._last_used + self.idle - time.monotonic()

    def _accept(self, listener: socket.socket) -> None:
        try:
            channel = Channel(socket.socket(fileno=listener._accept()[0]))  # type: ignore[attr-defined]
        except OSError:
            time.sleep(0.1)  # Out of descriptors: the client stays in the queue.
            return
        if channel.peer()[1] == os.geteuid():
            self._welcome(channel)
        else:
            channel.close()

    def _welcome(self, channel: Channel) -> None:
        visit = Visit(self, channel)
        with self._changed:
            self._visits.add(visit)
        threading.Thread(target=self._attend, args=(visit,), daemon=True).start()

    def _attend(self, visit: Visit) -> None:
        try:
            visit.serve()
        except (EOFError, OSError, SandboxError):
            pass  # The client has gone.
        finally:
            with self._changed:
                self._visits.remove(visit)
                self._changed.notify_all()
            os.eventfd_write(self._wake, 1)

    def _ask(self, question: Question) -> Answer | bool | None:
        from kidglove.approval.approval_socket import ApprovalSocket

        ask = getattr(self.asker, "ask", None) or ApprovalSocket(self.box.workspace)
        return ask(question)
