"""This owner's proxy process, and the thread that waits for a sandbox to need it."""

from __future__ import annotations

import os
import select
import sys
import threading

from kidglove.core import helpers
from kidglove.core.helpers import Child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MAIN = "import sys; sys.path += sys.argv[1:]; from kidglove.network.proxy import main; main()"


def _command() -> tuple[list[str], dict[str, str]]:
    # Not our own sys.path, which may begin in the workspace: this process will hold the secrets.
    site = sys.modules.get("site")
    user_packages = [site.USER_SITE] if site and site.ENABLE_USER_SITE else []
    argv = [sys.executable, "-P", "-s", "-c", _MAIN, helpers.PACKAGE_PARENT, *user_packages]
    return argv, helpers.least_environment()


class Doorbell:
    """Calls a function, once, when a descriptor becomes readable."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._poller: select.epoll | None = None
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        with self._lock:
            if self._poller is None:
                self._poller = select.epoll()
                threading.Thread(target=self._run, args=(self._poller,), name="kidglove-egress", daemon=True).start()
            self._callbacks[descriptor] = callback
            self._poller.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def forget(self, descriptor: int) -> Callable[[], None] | None:
        with self._lock:
            callback = self._callbacks.pop(descriptor, None)
            if callback and self._poller:
                self._poller.unregister(descriptor)
            return callback

    def _run(self, poller: select.epoll) -> None:
        while True:
            for descriptor, _ in poller.poll(maxevents=1):
                if callback := self.forget(descriptor):
                    callback()
                callback = None  # or it would keep a closed sandbox's objects alive


proxy = Child(_command)
doorbell = Doorbell()
os.register_at_fork(after_in_child=doorbell.reset)
