"""This process's zygote. The module is small, so that a command line can start one before it loads the rest."""

from __future__ import annotations

import os

from kidglove.core import helpers, wire
from kidglove.core.wire import CLOSE, MAKE_SPARE

TYPE_CHECKING = False
if TYPE_CHECKING:
    pass


class _Zygote(helpers.Child):
    def close_slowly(self, descriptor: int) -> None:
        """The last close of an inotify instance waits for the kernel for some 10 ms. Let the zygote do that."""
        self._send_if_running(CLOSE, descriptor)
        os.close(descriptor)

    def expect_first(self) -> None:
        """Call once a launch is sure to follow. The first one's keeper is then forked while its plan is being made."""
        if not self._has_launched:
            self._send_if_running(MAKE_SPARE)

    def expect_more(self) -> None:
        """Call after a launch. From the second on, the zygote keeps a spare keeper."""
        if self._has_launched:
            self._send_if_running(MAKE_SPARE)
        self._has_launched = True

    def _send_if_running(self, word: bytes, *descriptors: int) -> None:
        with self._lock:
            try:
                if self._channel:
                    wire.send_descriptors(self._channel, *descriptors, word=word)
            except OSError:
                pass


zygote = _Zygote(helpers.command)
