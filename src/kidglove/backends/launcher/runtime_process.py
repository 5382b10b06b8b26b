"""The runtime as the bridge's child: starting it, hearing its complaints, and noticing its end."""

from __future__ import annotations

import os
import resource
import select
import time

from kidglove.core.plan import Failure, StepError, step
from kidglove.core.posix import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.core.plan import Runtime

LAST_WORDS = 600
_KEPT_WORDS = 1 << 14
_DESCRIPTOR_TABLE = 1024
_GO_STACK = "\ngoroutine "  # runc and runsc follow the reason with pages of this


class RuntimeProcess:
    def __init__(self, runtime: Runtime, its_input: int, its_output: int) -> None:
        self.has_ended = False
        self._runtime = runtime
        self._complaints, self._its_errors = os.pipe()
        os.set_blocking(self._complaints, False)
        self._its_streams = its_input, its_output, self._its_errors
        self._said = b""
        self._pid = 0
        self._awaited: dict[int, int | None] = {}  # the status of each, once it has ended
        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def descriptors(self) -> list[int]:
        """Call `attend` when any is readable."""
        return [self._complaints, self._child_ended]

    def start(self, argv: tuple[str, ...]) -> None:
        self._pid, self.has_ended = self._spawn(argv, self._its_streams), False

    def save(self, timeout: float) -> None:
        """Have it save its memory, and start what takes its place if that ends it."""
        self._said = b""
        deadline = time.monotonic() + timeout
        saver = self._spawn(self._runtime.save, (0, self._its_errors, self._its_errors))
        self._awaited = {saver: None}
        poller = select.poll()
        for descriptor in self.descriptors():
            poller.register(descriptor, select.POLLIN)
        while (status := self._awaited[saver]) is None or (self._runtime.resume and not status and not self.has_ended):
            if time.monotonic() > deadline:
                raise self.failure(f"its memory was not saved within {timeout:g} s")
            poller.poll(100)
            self.attend()
        if status:
            raise self.failure("its memory could not be saved")
        if self._runtime.resume:
            self.start(self._runtime.resume)

    def attend(self) -> None:
        try:
            os.read(self._child_ended, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.has_ended |= ended[0] == self._pid
                if ended[0] in self._awaited:
                    self._awaited[ended[0]] = ended[1]
        except (BlockingIOError, ChildProcessError):
            pass
        try:
            self._said = (self._said + os.read(self._complaints, 1 << 16))[-_KEPT_WORDS:]
        except BlockingIOError:
            pass

    def failure(self, reason: str) -> StepError:
        self.attend()
        said = self._said.decode(errors="replace").partition(_GO_STACK)[0].strip()[-LAST_WORDS:]
        return StepError(Failure(f"running {self._runtime.name}", 0, f"{reason}: {said}" if said else reason))

    def _spawn(self, argv: tuple[str, ...], streams: tuple[int, int, int]) -> int:
        actions: list[tuple[Any, ...]] = [
            (os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)
        ]
        if self._runtime.name == "runsc":
            # Each time that a process with threads outgrows its table of descriptors, the kernel stalls it for some
            # 15 ms. With this one inherited, gVisor's processes start with a large table.
            last = min(_DESCRIPTOR_TABLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
            actions.append((os.POSIX_SPAWN_OPEN, last, os.devnull, os.O_RDONLY, 0))
        with step(f"starting {self._runtime.name}"):
            environment = dict(self._runtime.environment)
            ignored = (signal.SIGPIPE, signal.SIGXFSZ)
            return os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsigdef=ignored)
