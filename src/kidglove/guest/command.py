"""One command, from its start until the last holder of its output has gone."""

from __future__ import annotations

import os
import select
import time

from kidglove.core import protocol
from kidglove.core.posix import enlarge
from kidglove.guest import interrupts, processes
from kidglove.guest.link import Link, waiting
from kidglove.guest.streams import Streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.guest.spawn import Spawner

NEVER = float("inf")
_TIMED_OUT = 124
_CANNOT_RUN = 126
# After the command exits, how long a child such as `>(tee log)` may take to finish its output.
_GRACE = 0.1
_TERMINAL_BUFFER = 1 << 17
_FULL_PIPE = 1 << 16
_WORTH_MOVING = 1 << 18
_GATHERING = 0.0001
_END_OF_FILE = b"\x04"


class Command:
    def __init__(self, link: Link, number: int, counters: dict[str, Callable[[], int]]) -> None:
        self.link = link
        self.number = number
        self.streams = Streams()
        self.pid = -1
        self.status: int | None = None
        self.limit: str | None = None
        self.deadline = NEVER
        self.shared_the_sandbox = False
        self._counters = counters
        self._hits_before = {name: count() for name, count in counters.items()}
        self._input = bytearray()
        self._input_ended = False
        self._mid_line = False
        self._must_interrupt = False
        self._unwanted: set[int] = set()
        self._enlarged: set[int] = set()
        # Once the grace is over: for each stream, the bytes that were written in time.
        self._still_owed: dict[int, int] | None = None
        self._reported = False

    def start(self, request: dict[str, Any], spawner: Spawner) -> None:
        try:
            os.chdir(request["cwd"])
            self.streams.open(request)
            self._must_interrupt = spawner.must_interrupt and self.streams.input == self.streams.terminal
            processes.mark_next_child(self.number)
            self.pid = spawner.command(
                request["argv"], request["env"], self.streams.theirs, self.streams.their_terminal, request["account"]
            )
        except BlockingIOError:
            self.status, self.limit = _CANNOT_RUN, "pids"
        except OSError as error:
            self._report(protocol.failed(error))
            return
        finally:
            self.streams.release_theirs()
        if request["timeout"] is not None:
            self.deadline = time.monotonic() + request["timeout"]
        if request["announce"]:
            self.link.send(protocol.frame(protocol.STARTED, max(self.pid, 0).to_bytes(4, "little")))

    @property
    def running(self) -> bool:
        return self.pid > 0 and self.status is None

    @property
    def finished(self) -> bool:
        return self.link.descriptor < 0 and not self.running and not self.streams.outputs

    def kill(self, limit: str | None = None) -> None:
        if self.running:
            self.limit = self.limit or limit
        if self.pid > 0:
            leader = self.pid if self.running else None  # Once reaped, its id may be another command's.
            processes.kill_all(lambda: processes.of_command(self.number, leader))

    def send_signal(self, number: int) -> None:
        # A child that has only just been forked leads no group yet.
        if self.running and not processes.send_signal(-self.pid, number):
            processes.send_signal(self.pid, number)

    def interrupt(self, call: int, signals: list[int]) -> None:
        """For a persistent shell. It is signalled first, so that it does not go on to the call's next command."""
        if self.running:
            for number in signals:
                processes.send_signal(self.pid, number)
        if self.pid > 0:
            shell = self.pid if self.running else None
            processes.kill_all(lambda: processes.of_call(self.number, shell, call))

    def claim_hit(self, limit: str) -> bool:
        """Whether that limit was hit since this was last asked. A persistent shell asks for each of its calls."""
        if limit not in self._counters:
            return False
        before, self._hits_before[limit] = self._hits_before[limit], self._counters[limit]()
        return self._hits_before[limit] > before

    def stop_forwarding(self, kind: int) -> None:
        """Its reader has gone, so the command should meet a broken pipe."""
        self._unwanted.add(kind)

    def exited(self, status: int) -> None:
        self.status = _TIMED_OUT if self.limit == "timeout" else status
        self.deadline = time.monotonic() + _GRACE
        self.streams.close_input()

    def take(self, frames: list[tuple[int, bytes]]) -> None:
        for kind, payload in frames:
            if kind == protocol.INPUT:
                is_ours = self._must_interrupt and self.streams.input >= 0
                self._input += interrupts.deliver(payload, self.streams.terminal, self.pid) if is_ours else payload
                self._mid_line = payload[-1:] not in b"\r\n" + _END_OF_FILE
            elif self.streams.input == self.streams.terminal:
                self._input += _END_OF_FILE * (1 + self._mid_line)  # In mid-line, the first only ends the line.
            else:
                self._input_ended = True
        self._feed()

    def interests(self) -> dict[int, int]:
        # Reading one side only while the other has room is all the flow control there is.
        wanted = {} if self.link.congested else dict.fromkeys(self.streams.outputs, select.POLLIN)
        if self.link.descriptor >= 0:
            wanted[self.link.descriptor] = self.link.interest(reading=not self._input)
        if self._input and self.streams.input >= 0:
            wanted[self.streams.input] = wanted.get(self.streams.input, 0) | select.POLLOUT
        return wanted

    def advance(self, ready: dict[int, int], now: float, others_alive: bool) -> None:
        events = ready.get(self.link.descriptor, 0)
        if events & (select.POLLHUP | select.POLLERR):
            self.link.abandon()
        elif events & select.POLLIN:
            self.take(self.link.receive())
        self.link.flush()
        self._feed()
        if now >= self.deadline:
            self._expire()
        for descriptor, kind in list(self.streams.outputs.items()):
            if self.link.congested:
                break
            if kind in self._unwanted:
                self.streams.close_output(descriptor)
            elif descriptor in ready or self._still_owed:
                self._forward(descriptor, kind)
        if self.status is not None and not self._reported and not self.link.congested and self._drained():
            self._report(protocol.exited(self.status, self.limit or self._limit_hit(), others_alive))
        if self.link.descriptor >= 0 and (self.link.lost or (self._reported and not self.link.congested)):
            # From here on output is read and dropped, so that a daemon does not die of a broken pipe.
            self.link.close()
            if self.running and self.number >= 0:
                self.kill()

    def _feed(self) -> None:
        if self._input and self.streams.input >= 0:
            try:
                del self._input[: os.write(self.streams.input, self._input)]
            except BlockingIOError:
                pass
            except OSError:
                self.streams.close_input()
        if self.streams.input < 0:
            self._input.clear()
        elif self._input_ended and not self._input:
            self.streams.close_input()

    def _expire(self) -> None:
        self.deadline = NEVER
        if self.running:
            self.kill("timeout")
        else:
            self._still_owed = {
                descriptor: _TERMINAL_BUFFER if descriptor == self.streams.terminal else waiting(descriptor)
                for descriptor in self.streams.outputs
            }

    def _forward(self, descriptor: int, kind: int) -> None:
        if descriptor in self._enlarged and self.running and waiting(descriptor) < _WORTH_MOVING:
            time.sleep(_GATHERING)  # Moving a torrent in small sips would take processor time from its source.
        try:
            size = self.link.forward(kind, descriptor, is_pipe=descriptor != self.streams.terminal)
        except BlockingIOError:
            if self._still_owed:
                self._still_owed.pop(descriptor, None)
            return
        except OSError:  # a terminal's way of ending
            size = 0
        if not size:
            self.streams.close_output(descriptor)
        elif size >= _FULL_PIPE and descriptor not in self._enlarged and descriptor != self.streams.terminal:
            self._enlarged.add(descriptor)
            enlarge(descriptor)
        if self._still_owed and descriptor in self._still_owed:
            self._still_owed[descriptor] -= size

    @property
    def must_not_wait(self) -> bool:
        """Whether `advance` has work that no descriptor will announce."""
        if self.link.congested or self._reported:
            return False
        return self._still_owed is not None or (self.status is not None and not self.streams.outputs)

    def _drained(self) -> bool:
        if self._still_owed is None:
            return not self.streams.outputs
        return all(self._still_owed.get(descriptor, 0) <= 0 for descriptor in self.streams.outputs)

    def _limit_hit(self) -> str | None:
        # The counters are the sandbox's. A command that succeeded beside others is not blamed.
        if self.status == 0 and self.shared_the_sandbox:
            return None
        return next((name for name, count in self._counters.items() if count() > self._hits_before[name]), None)

    def _report(self, last_frame: bytes) -> None:
        self._reported, self._still_owed, self.deadline = True, None, NEVER
        self.link.send(last_frame)
