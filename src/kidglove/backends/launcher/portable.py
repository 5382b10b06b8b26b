"""Starting a guest with no help from Linux: a fresh interpreter, under whatever program confines it."""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from kidglove.backends.launcher.door import Supervised
from kidglove.core import helpers, wire

if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.core.plan import ProtectiveMount
    from kidglove.core.posix import socket

_MAIN = "import sys; sys.path.append(sys.argv[1]); from kidglove.backends.launcher.portable_guest import main; main()"
_LONGEST_COMPLAINT = 500


def executable() -> str:
    """Not a virtual environment's link to it, which a sandbox may be unable to follow."""
    return os.path.realpath(sys.executable)


class Guest(Supervised):
    """`respelled` is text to replace in the values of each command's variables, as (old, new)."""

    def __init__(
        self,
        wrapper: Sequence[str],
        *,
        largest_file: int | None,
        protective_mounts: Sequence[ProtectiveMount] = (),
        respelled: Sequence[tuple[str, str]] = (),
    ) -> None:
        ours, theirs = wire.pair()
        super().__init__(ours, protective_mounts)
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._spawn([*wrapper, executable(), "-S", "-P", "-B", "-c", _MAIN, helpers.PACKAGE_PARENT], theirs)
            self.start(marshal.dumps((largest_file, tuple(respelled))), self._complaint)
        except BaseException:
            self.close()
            raise

    def _spawn(self, argv: list[str], door: socket.socket) -> None:
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=door.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env=helpers.least_environment(),
                start_new_session=True,
            )
        finally:
            door.close()

    def _complaint(self) -> str:
        assert self._process and self._process.stderr
        self._process.kill()
        said = self._process.stderr.read().decode(errors="replace").strip()
        return said[-_LONGEST_COMPLAINT:] or f"it ended with status {self._process.wait()}"

    def close(self) -> None:
        super().close()
        if self._process and self._process.stderr:
            self._process.kill()
            self._process.wait()
            self._process.stderr.close()
