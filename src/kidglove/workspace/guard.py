"""Keeping a running sandbox's protective mounts true, from outside, where no supervisor judges its calls.

That is so beneath a layer and outside the live folders, where every change is the host's. A mount over a file falls off
when the host renames another over it, and nothing can be mounted over a file that is not there. So a thread watches for
both, and each command is preceded by a look at whatever the thread has not seen yet.
"""

from __future__ import annotations

import os
import select
import threading
import time

from kidglove.core.posix import pipe_without_waits
from kidglove.errors import KidgloveError, SandboxError
from kidglove.workspace.watch import Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.backends.base import Instance
    from kidglove.core.plan import ProtectiveMount
    from kidglove.workspace.scan import Scan

_SHORTEST_POLL = 0.05  # where folders cannot be watched
_FIRST_EXTENSION = 0.1


class Guard:
    """Sandboxes can share one."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.lock = threading.RLock()  # Its thread rebuilds the scan in place.
        self._instances: dict[Instance, Callable[[str], None]] = {}
        self._failure: str | None = None
        self._has_run = False
        self._closed = False
        self._wake = self._waker = -1
        self._watch = Watch(scan.indexes, scan.rules)
        try:
            self._take()
            scan.refuse_futile_grants()
        except BaseException:
            self._watch.close()
            raise

    def attach(
        self, instance: Instance, protective_mounts: tuple[ProtectiveMount, ...], on_failure: Callable[[str], None]
    ) -> None:
        """`protective_mounts` are those that it was launched with. `on_failure` must stop it."""
        with self.lock:
            if self._failure:
                raise SandboxError(self._failure)
            self._instances[instance] = on_failure
            if protective_mounts != self.scan.protective_mounts:
                instance.protect(self.scan.protective_mounts)
            if self._wake < 0:
                self._wake, self._waker = pipe_without_waits()
                threading.Thread(target=self._run, name="kidglove-guard", daemon=True).start()

    def detach(self, instance: Instance) -> None:
        self._instances.pop(instance, None)

    def before_command(self) -> None:
        with self.lock:
            # Before a first command, with watches still being added, the scan is only just taken.
            self._guarded(lambda: self._catch_up(thorough=self._has_run or not self._watch.is_growing))
            self._has_run = True

    def close(self) -> None:
        with self.lock:
            if self._closed:
                return
            self._closed = True
            self._instances.clear()
            self.scan.close()
            self._watch.close()
            if self._wake >= 0:
                os.write(self._waker, b".")
                os.close(self._waker)

    def _catch_up(self, *, thorough: bool, force: bool = False) -> None:
        changed = self._watch.catch_up(every_entry=True)
        if thorough and not self._watch.is_complete:
            changed |= self._watch.look_again()
        if changed or force:
            self._take()

    def _take(self) -> None:
        scan = self.scan
        for _ in range(3):
            began_ns = time.time_ns()
            scan.take()
            for instance in list(self._instances):
                try:
                    instance.protect(scan.protective_mounts)
                except SandboxError as error:
                    self._stop(instance, _failure(error))
            noted = (path for index in scan.indexes for path, _ in index.entries())
            if not self._watch.focus((*scan.masked, *scan.locks.locked, *scan.locks.absent, *noted), began_ns):
                break

    def _guarded(self, work: Callable[[], None]) -> None:
        if self._closed:
            return
        try:
            work()
        except Exception as error:
            # Whatever went wrong, a secret may now lie open.
            self._failure = _failure(error)
            for instance in list(self._instances):
                self._stop(instance, self._failure)

    def _stop(self, instance: Instance, reason: str) -> None:
        if on_failure := self._instances.pop(instance, None):
            on_failure(reason)

    def _run(self) -> None:
        poller = select.poll()
        for descriptor in {self._wake, self._watch.descriptor} - {-1}:
            poller.register(descriptor, select.POLLIN)
        due = time.monotonic() + _FIRST_EXTENSION
        while True:
            poller.poll(None if self._watch.is_complete else max(0, due - time.monotonic()) * 1000)
            with self.lock:
                if self._closed:
                    break
                started = time.monotonic()
                self._guarded(self._on_time if started >= due else lambda: self._catch_up(thorough=False))
                if started >= due and not self._watch.is_growing:
                    due = time.monotonic() + max(_SHORTEST_POLL, 4 * (time.monotonic() - started))
            time.sleep(0)  # Lets a waiting command take the lock.
        os.close(self._wake)

    def _on_time(self) -> None:
        self._catch_up(thorough=False, force=self._watch.is_growing and self._watch.extend())


def _failure(error: Exception) -> str:
    cause = str(error) if isinstance(error, KidgloveError | OSError) else repr(error)
    return f"its masks and locks could not be kept in place ({cause})"
