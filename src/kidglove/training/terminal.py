"""The agent's shell."""

import os
import threading

from kidglove.sandbox.local.context import MountContext
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.local.shell.bash import Bash
from kidglove.sandbox.local.shell.driver import State
from kidglove.sandbox.local.shell.persistent import PersistentShell
from kidglove.sandbox.results import Result
from kidglove.training.stage import Stage

_TIMEOUT = 20.0
_MOST_OUTPUT = 30_000


class Terminal(PersistentShell):
    """It starts at once, in the task's folder and as the task's user."""

    def __init__(
        self, handle: LocalHandle, stage: Stage, seed: int, variables: dict[str, str], state: State | None
    ) -> None:
        super().__init__(
            handle.runtime, handle.approvals, _MOST_OUTPUT, folder=stage.workdir, env=variables, user=stage.user
        )
        self._seed = seed
        self.begin(state)

    def step(self, command: str, seconds: float) -> Result:
        return self.run(command, seconds, _MOST_OUTPUT, None, threading.Event())

    def new_bash(self, context: MountContext, folder: str) -> Bash:
        try:
            bash = super().new_bash(context, folder)
        except OSError:  # The agent has removed it.
            bash = super().new_bash(context, "/")
        bash.run(os.fsencode(f"umask 022; RANDOM={self._seed}"), _TIMEOUT, 1, own_capacity=1)
        return bash
