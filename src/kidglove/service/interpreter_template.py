"""What the template `code-interpreter-v1` adds: IPython's kernel, a server for it, and sandboxes where both run."""

import shlex
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from kidglove.errors import KidgloveError, PolicyError
from kidglove.sandbox.interpreter.installation import GUEST, Installation, guest_sources, install
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.process import Process, run_to_end
from kidglove.sandbox.threads import in_background
from kidglove.text import printable

_FOLDER = "/var/lib/kidglove-interpreter"
# Command rules know a program by its name, so a template that denies `python3` has no interpreter either.
_INSTALLED = Installation(f"{_FOLDER}/bin/python3", f"{_FOLDER}/packages")
START = _INSTALLED.argv(f"from {GUEST}.server import main; main()")
TIME_TO_START = 60
_COMPILE = f"""sys.dont_write_bytecode = False
import {GUEST}.server, {GUEST}.kernel, {GUEST}.python, pandas, matplotlib.pyplot, matplotlib_inline.backend_inline
sys.modules["debugpy"] = None
import ipykernel.ipkernel
"""
_LAST_OF_OUTPUT = 2000
_HEAD_START = 0.2  # seconds for a caller's first cell, before a refill competes with it
_PAUSE_AFTER_FAILURE = 10.0


def add_interpreter(handle: LocalHandle) -> None:
    found = install(lambda argv: Process(handle.start_program(argv, {})), _FOLDER)
    for name, source in guest_sources().items():
        handle.write_file(f"{_INSTALLED.packages}/{GUEST}/{name}.py", source.encode(), "root")
    handle.write_file(_INSTALLED.python, f'#!/bin/sh\nexec {shlex.quote(found.python)} "$@"\n'.encode(), "root")
    for argv in (["chmod", "755", _INSTALLED.python], _INSTALLED.argv(_COMPILE)):
        if (result := run_to_end(handle.start_program(argv, {}))).exit_code:
            raise PolicyError(f"IPython's kernel does not run in it: {printable(result.stderr[-_LAST_OF_OUTPUT:])}")


class WarmSandboxes:
    """A few sandboxes, each made by `make`. Nobody waits for one: a caller who finds none starts their own."""

    def __init__(self, make: Callable[[], LocalHandle], size: int) -> None:
        self._make, self._size = make, size
        self._ready: deque[LocalHandle] = deque()
        self._wanted, self._closed = threading.Event(), threading.Event()
        self._worker = in_background("interpreters", self._fill)

    @property
    def ready(self) -> int:
        return len(self._ready)

    def take(self) -> LocalHandle | None:
        try:
            while True:
                handle = self._ready.popleft()
                with suppress(OSError):
                    if handle.runtime.is_alive():
                        return handle
                handle.close()
        except IndexError:
            return None
        finally:
            self._wanted.set()

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()
        self._worker.join()
        while handle := self.take():
            handle.close()

    def _fill(self) -> None:
        while not self._closed.wait(_HEAD_START):
            self._wanted.clear()
            try:
                while self.ready < self._size and not self._closed.is_set():
                    self._ready.append(self._make())
            except (KidgloveError, OSError):  # The next caller meets the same trouble, and is told.
                self._closed.wait(_PAUSE_AFTER_FAILURE)
            if not self._closed.is_set():
                self._wanted.wait()
