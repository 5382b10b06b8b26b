"""The guest's main loop: one thread that takes requests and keeps every command moving."""

from __future__ import annotations

import errno
import os
import select
import time

from kidglove.core import protocol
from kidglove.core.linux import privileges
from kidglove.core.posix import IS_LINUX, pipe_without_waits, signal
from kidglove.guest import entries, files, freezer, groups, processes
from kidglove.guest.command import NEVER, Command
from kidglove.guest.link import Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from kidglove.guest.renames import Renames
    from kidglove.guest.spawn import Spawner
    from kidglove.guest.watchdog import Watchdog

_LONGEST_POLL = 3600.0


class Server:
    """`accept` returns the next request's stream when `door` is readable, or None once the owner has gone.

    Each of `counters` says how often the limit of that name has been hit.
    """

    def __init__(
        self,
        door: int,
        accept: Callable[[], int | None],
        spawner: Spawner,
        counters: dict[str, Callable[[], int]],
        watchdog: Watchdog | None,
        renames: Renames | None = None,
    ) -> None:
        self._door = door
        self._accept = accept
        self._spawner = spawner
        self._counters = counters
        self._watchdog = watchdog
        self._renames = renames
        self._arrivals: list[Link] = []
        self._freezes: list[Link] = []  # They wait while a folder is being rebuilt.
        self._commands: list[Command] = []
        self._has_children = False
        self._is_held = False

    def serve(self) -> None:
        if IS_LINUX and os.getpid() != 1:
            # A daemon would otherwise pass to a process above us, out of reach of timeouts and the watchdog.
            privileges.adopt_orphans()
        child_ended, wake = pipe_without_waits()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        while True:
            ready = self._wait(child_ended)
            if self._renames and self._renames.descriptor in ready:
                self._renames.hear()
            if self._door in ready:
                stream = self._accept()
                if stream is None:
                    return
                if stream >= 0:
                    self._arrivals.append(Link(stream))
                    ready[stream] = select.POLLIN
            for link in [link for link in self._arrivals if link.descriptor in ready]:
                self._hear(link)
            if child_ended in ready:
                os.read(child_ended, 4096)
                self._reap()
            while self._freezes and not self._rebuilder():
                _freeze_until_hung_up(self._freezes.pop(0))
            now = time.monotonic()
            if self._watchdog and self._has_children and now >= self._watchdog.due:
                self._watchdog.look()
            for command in list(self._commands):
                command.advance(ready, now, self._has_children)
                if command.finished:
                    command.streams.close()
                    self._commands.remove(command)

    def disown_commands(self) -> None:
        """This is a copy, restored from memory. What was running goes on, though its owner is not here."""
        for command in self._commands:
            command.number = -1
        processes.renew_marks()

    def _wait(self, child_ended: int) -> dict[int, int]:
        poller = select.poll()
        for descriptor in (self._door, child_ended, *(link.descriptor for link in self._arrivals)):
            poller.register(descriptor, select.POLLIN)
        if self._renames and not self._freezes:
            poller.register(self._renames.descriptor, select.POLLIN)
        due = self._watchdog.due if self._watchdog and self._has_children else NEVER
        for command in self._commands:
            for descriptor, events in command.interests().items():
                poller.register(descriptor, events)
            due = min(due, 0 if command.must_not_wait else command.deadline)
        return dict(poller.poll(1000 * max(0, min(due - time.monotonic(), _LONGEST_POLL))))

    def _hear(self, link: Link) -> None:
        frames = link.receive()
        if not frames and not link.lost:
            return
        self._arrivals.remove(link)
        if frames:
            request = protocol.parse_request(frames[0][1])
            if self._is_held and request["op"] in protocol.HELD_BACK and not request.get("despite_hold"):
                link.send(protocol.failed(OSError(errno.EBUSY, "the sandbox is held")))
                link.close()
                return
            if request["op"] == "run":
                self._run(link, request, frames[1:])
                return
            if request["op"] == "freeze":
                self._freezes.append(link)
                return
            try:
                self._answer(link, request)
            except OSError as error:
                link.send(protocol.failed(error))
        link.close()

    def _run(self, link: Link, request: dict[str, Any], first_input: list[tuple[int, bytes]]) -> None:
        command = Command(link, request["command"], self._counters)
        for other in self._commands:
            if other.running:
                other.shared_the_sandbox = command.shared_the_sandbox = True
        self._commands.append(command)
        command.start(request, self._spawner)
        if command.running and not IS_LINUX:
            groups.started(command.pid, command.number)
        command.take(first_input)
        if self._watchdog and not self._has_children:
            self._watchdog.wake()
        self._has_children |= command.running

    def _answer(self, link: Link, request: dict[str, Any]) -> None:
        op = request["op"]
        if op in ("read", "write", "entries"):
            serve = entries.serve if op == "entries" else files.serve
            processes.mark_next_child(0)
            self._spawner.fork(lambda: serve(request), [link.descriptor, link.descriptor, 2])
            return
        if op == "usage":
            link.send(protocol.usage(*processes.usage()))
            return
        if op == "hold":
            self._is_held = True
            spared = [each.pid for each in self._commands if each.running and each.number in request["spared"]]
            processes.kill_all(lambda: [each for each in processes.all_but(spared) if each.pid != self._rebuilder()])
            if any(not each.dead and each.pid != self._rebuilder() for each in processes.all_but(spared)):
                raise OSError(errno.EBUSY, "a process could not be ended")
        elif op == "release":
            self._is_held = False
        elif op == "kill_all":
            for command in self._commands:
                if command.running:
                    command.limit = request["limit"]
            processes.kill_all(lambda: [each for each in processes.descendants() if each.pid != self._rebuilder()])
        elif named := next((each for each in self._commands if each.number == request.get("command")), None):
            _control(named, request)
        elif op == "kill" and self._has_children:  # The command is over, but its daemons may not be.
            processes.kill_all(lambda: processes.of_command(request["command"], leader=None))
        link.send(protocol.frame(protocol.DONE))

    def _rebuilder(self) -> int:
        return self._renames.worker if self._renames else 0

    def _reap(self) -> None:
        failed = False
        if self._renames:
            self._renames.attend_to_worker()
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._renames:
                    self._renames.child_ended(ended[0])
                groups.reaped(ended[0])
                code = os.waitstatus_to_exitcode(ended[1])
                for command in self._commands:
                    if command.running and command.pid == ended[0]:
                        command.exited(code if code >= 0 else 128 - code)
                        failed |= code != 0
        except ChildProcessError:
            self._has_children = bool(groups.targets())  # Only on Linux do orphans become ours.
        if failed and self._watchdog and self._has_children:
            self._watchdog.look()  # What it left behind may show why it failed.


def _freeze_until_hung_up(link: Link) -> None:
    """Nothing else is served meanwhile, so no new process starts either."""
    stopped = freezer.freeze()
    link.send(protocol.frame(protocol.DONE))
    poller = select.poll()
    poller.register(link.descriptor, select.POLLIN)
    poller.poll()
    freezer.thaw(stopped)
    link.close()


def _control(command: Command, request: dict[str, Any]) -> None:
    op = request["op"]
    if op == "kill":
        command.kill(request["limit"])
    elif op == "interrupt":
        command.interrupt(request["call"], request["signals"])
    elif op == "claim_hit" and not command.claim_hit(request["limit"]):
        raise OSError(errno.ENOENT, "that limit was not hit")
    elif op == "resize":
        command.streams.resize(request["rows"], request["columns"])
    elif op == "require_line_mode" and not command.streams.is_in_line_mode():
        raise OSError(errno.EBUSY, "a program reads the terminal key by key")
    elif op == "stop_forwarding":
        command.stop_forwarding(request["stream"])
    elif op == "signal":
        command.send_signal(request["signal"])
