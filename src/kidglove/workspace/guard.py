"""Keeping a running sandbox's protective mounts true, from outside.

A mount over a file falls off when the host replaces that file by renaming another over it, and nothing can be
mounted over a file that is not there. So a thread watches for both, and each command is also preceded and
followed by a look at whatever the thread has not seen yet.
"""

from __future__ import annotations

import os
import select
import threading
import time

from kidglove.core.posix import pipe_without_waits
from kidglove.errors import KidgloveError, SandboxError
from kidglove.workspace import recovery
from kidglove.workspace.watch import Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.backends.base import Instance
    from kidglove.core.plan import ProtectiveMount
    from kidglove.host.sessions import Session
    from kidglove.workspace.file_rules import Quarantined
    from kidglove.workspace.scan import Scan

_SHORTEST_POLL = 0.05  # where folders cannot be watched
_FIRST_EXTENSION = 0.1


class Guard:
    """Unless the folders are `is_written` by commands, every change is the host's, and sandboxes can share a guard."""

    def __init__(self, scan: Scan, session: Session, *, is_written: bool = True) -> None:
        self._is_written = is_written
        self.scan = scan
        self._journal = recovery.Journal(session)
        self._lock = threading.RLock()
        self._instances: dict[Instance, Callable[[str], None]] = {}
        self._failure: str | None = None
        self.lost_track = False  # while commands ran, so what they made last has to be swept from the journal
        self._commands = 0
        self._has_run = False
        self._left_processes = False  # since the sandbox was last at rest
        self._lingering = False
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
        with self._lock:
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
        with self._lock:
            # Before a first command, with watches still being added, the scan is only just taken.
            self._guarded(lambda: self._catch_up(thorough=self._has_run or not self._watch.is_growing))
            self._has_run = True
            if not self._commands:
                self._left_processes = False
            self._commands += 1

    def after_command(self, *, others_alive: bool | None) -> list[Quarantined]:
        """`others_alive` is None for work that neither started a process nor learned of any."""
        with self._lock:
            self._guarded(self._settle)
            self._commands -= 1
            self._left_processes |= self._lingering if others_alive is None else others_alive
            if not self._commands:
                self._lingering = self._left_processes
            return self.scan.take_quarantined()

    def close(self) -> list[Quarantined]:
        """Call once no process of the sandbox is left."""
        with self._lock:
            if self._closed:
                return []
            self._instances.clear()
            try:
                if self._sandbox_active and (self.lost_track or not self._failure):
                    self._commands = 1
                    self._settle()
            finally:
                self._closed = True
                self.scan.close()
                self._watch.close()
                if self._wake >= 0:
                    os.write(self._waker, b".")
                    os.close(self._waker)
            return self.scan.take_quarantined()

    @property
    def _sandbox_active(self) -> bool:
        return self._is_written and (self._commands > 0 or self._lingering)

    def _settle(self) -> None:
        # The versions of the sandbox's own files must be noted, so that a later change shows as the host's.
        self._catch_up(thorough=True, force=self.scan.masks.has_seen_sandbox_files)
        if self._commands == 1 and self._is_written:
            self.scan.locks.quarantined += self.scan.vet_new_repositories()

    def _catch_up(self, *, thorough: bool, force: bool = False) -> None:
        changed = self._watch.catch_up(every_entry=not self._sandbox_active)
        if thorough and not self._watch.is_complete:
            changed |= self._watch.look_again()
        if changed or force:
            self._take()

    def _take(self) -> None:
        scan = self.scan
        for _ in range(3):
            began_ns = time.time_ns()
            scan.take(sandbox_active=self._sandbox_active)
            for instance in list(self._instances):
                try:
                    instance.protect(scan.protective_mounts)
                except SandboxError as error:
                    self._stop(instance, _failure(error))
            noted = (path for index in scan.indexes for path, _ in index.entries())
            if not self._watch.focus((*scan.masked, *scan.locks.locked, *scan.locks.reserved, *noted), began_ns):
                break
        if self._is_written:
            self._journal.note(scan)

    def _guarded(self, work: Callable[[], None]) -> None:
        if self._closed:
            return
        try:
            work()
        except Exception as error:
            # Whatever went wrong, a secret may now lie open.
            self.lost_track |= self._sandbox_active and not self._failure  # Nothing has run since the first.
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
            with self._lock:
                if self._closed:
                    break
                started = time.monotonic()
                self._guarded(self._on_time if started >= due else lambda: self._catch_up(thorough=False))
                if started >= due and not self._watch.is_growing:
                    due = time.monotonic() + max(_SHORTEST_POLL, 4 * (time.monotonic() - started))
            time.sleep(0)  # Lets a waiting command take the lock.
        os.close(self._wake)

    def _on_time(self) -> None:
        if self._watch.is_growing:
            self._catch_up(thorough=False, force=self._watch.extend())
        else:
            self._catch_up(thorough=self._sandbox_active)


def _failure(error: Exception) -> str:
    cause = str(error) if isinstance(error, KidgloveError | OSError) else repr(error)
    return f"its masks and locks could not be kept in place ({cause})"
