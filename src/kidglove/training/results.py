"""The results file: JSON Lines that are only ever added to, so that a run can be stopped and resumed."""

from __future__ import annotations

import fcntl
import math
import os
import stat

from kidglove.errors import KidgloveError
from kidglove.text import printable
from kidglove.training import lines
from kidglove.training.job import VERSION, Outcome


class Results:
    """`rewards` has each job that is done, by its key. One that ended in an error is not."""

    def __init__(self, path: str) -> None:
        self.rewards: dict[str, float] = {}
        name = printable(path)
        try:
            self._file = open(path, "a+b")  # noqa: SIM115
        except OSError as error:
            raise KidgloveError(f"cannot open {name}: {error.strerror or 'it must be a plain file'}") from None
        try:
            if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                raise KidgloveError(f"{name} must be a plain file")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise KidgloveError(f"another run is writing {name}: wait for it, or name another file") from None
            raise

    def _resume(self) -> None:
        file = self._file
        file.seek(0)
        for place, outcome in lines.read(file, "a results file"):
            reward = outcome.get("reward", "")
            is_number = type(reward) in (int, float) and -math.inf < reward < math.inf
            if outcome.get("version") != VERSION or not (is_number or reward is None):
                raise KidgloveError(f"{place} is not a result of version {VERSION}: name another file")
            if is_number:
                self.rewards[str(outcome.get("key"))] = reward
        end = file.truncate(file.tell())
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.write(b"\n")

    def add(self, outcome: Outcome) -> None:
        self._file.write(lines.encoded(outcome))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
