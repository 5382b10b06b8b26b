"""The time before a sandbox's first ordinary command, in which the hosts of `network.setup` can be opened."""

from __future__ import annotations

import threading

from kidglove.errors import SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.network.egress import Egress


class SetupPhase:
    def __init__(self, *, is_over: bool) -> None:
        self.is_over = is_over
        self._lock = threading.Lock()  # held for as long as a setup command runs

    def begin_command(self, egress: Egress | None) -> None:
        """Must be followed by `end_command`. Commands that are not part of the setup wait until then."""
        self._lock.acquire()
        try:
            if self.is_over:
                raise SandboxError("the setup phase ended with the first other command: run setup before those")
            if egress:
                egress.set_setup(True)
        except BaseException:
            self._lock.release()
            raise

    def end_command(self, egress: Egress | None) -> None:
        try:
            if egress:
                egress.set_setup(False)
        except SandboxError:
            pass  # The proxy has gone, and its connections with it.
        finally:
            self._lock.release()

    def leave_behind(self) -> None:
        if not self.is_over:
            with self._lock:
                self.is_over = True
