"""The agent's shell."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from kidglove.integrations.bash.shell import Shell
from kidglove.integrations.bash.tool import BashTool
from kidglove.sandbox.local.invocation import Invocation

if TYPE_CHECKING:
    from kidglove.integrations.bash.driver import State
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.training.stage import Stage

_TIMEOUT = 20.0


class Terminal(BashTool):
    """It starts at once, in the task's folder and as the task's user."""

    def __init__(self, box: Sandbox, stage: Stage, seed: int, variables: dict[str, str], state: State | None) -> None:
        super().__init__(box)
        self._stage, self._seed, self._variables = stage, seed, variables
        self._shell = self._start(Invocation(box, ""))
        if state:
            self._shell.take_over(state, self._shell.first_names)

    def state(self) -> State:
        assert self._shell
        return self._shell.whole_state()

    def _new_shell(self, invocation: Invocation) -> Shell:
        folder = self._stage.workdir
        try:
            shell = Shell(invocation, self._max_output, folder=folder, env=self._variables, user=self._stage.user)
        except OSError:  # The agent has removed it.
            shell = Shell(invocation, self._max_output, folder="/", env=self._variables, user=self._stage.user)
        shell.run(os.fsencode(f"umask 022; RANDOM={self._seed}"), _TIMEOUT, 1, own_capacity=1)
        return shell
