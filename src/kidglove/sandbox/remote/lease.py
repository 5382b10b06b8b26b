"""What a client holds on a server lasts while it is renewed, so that a client that dies leaves nothing behind."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from kidglove.errors import SandboxError
from kidglove.sandbox.remote.transport import Answer, Ended, Transport

_RENEWALS = 4  # in the time that it lasts
_LONGEST_PAUSE = 60


class Lease:
    """On a "sandbox" or a "snapshot", given the answer that made it."""

    def __init__(self, transport: Transport, kind: str, made: Answer) -> None:
        self._transport, self._kind = transport, kind
        self._subject = {kind: made.get(kind, str)}
        self._owner = os.getpid()
        self._ended = threading.Event()
        pause = min(max(made.get("lease", int), 1) / _RENEWALS, _LONGEST_PAUSE)
        threading.Thread(target=self._renew, args=(pause,), name="kidglove-lease", daemon=True).start()

    def end(self) -> Answer | None:
        """None if it had ended already."""
        if self._ended.is_set() or os.getpid() != self._owner:
            return None
        self._ended.set()
        try:
            return self._transport.call(f"end_{self._kind}", **self._subject)
        except Ended:
            return None

    def abandon(self) -> None:
        with suppress(SandboxError):  # It will run out.
            self.end()

    def _renew(self, pause: float) -> None:
        while not self._ended.wait(pause):
            try:
                self._transport.call(f"renew_{self._kind}", **self._subject)
            except Ended:
                return
            except SandboxError:
                continue  # The server may be restarting.
