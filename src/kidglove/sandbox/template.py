"""What a pool's sandboxes are made from."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kidglove.backends.registry import backend_for
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import shares
from kidglove.policy.model import Policy
from kidglove.record import Record
from kidglove.sandbox import validation
from kidglove.sandbox.local.origin import found, needs_layers
from kidglove.sandbox.sandbox import Sandbox
from kidglove.text import printable

if TYPE_CHECKING:
    from kidglove.sandbox.local.runtime import Runtime
    from kidglove.sandbox.results import Result
    from kidglove.storage.layers.snapshots import Snapshot

_LAST_LINES = 10
_LONGEST_LINE = 300


class Recipe(Record):
    workspace: validation.Path | None
    policy: Policy | None
    snapshot: Snapshot | str | None
    setup: str | Sequence[validation.Command]


class Template:
    """It keeps one idle sandbox, whose scan of the host and whose secrets the members share.

    Where the host's files are written, or there are no layers, nothing can be shared: each member starts afresh.
    """

    def __init__(self, recipe: Recipe) -> None:
        policy = Policy() if recipe.policy is None else recipe.policy
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a Policy, as from Policy.load(path), not {type(policy).__name__}")
        commands = _commands(recipe.setup)
        backend = backend_for(policy)
        for feature, is_used in (("workspace", recipe.workspace is not None), ("setup", commands)):
            if is_used and not backend.has_layers:
                raise PolicyError(f"a pool's {feature} {needs_layers(backend)}")
        if policy.image and backend.has_layers:
            from kidglove.storage.images.image_store import find

            # Its name may later lead to another image, which the template's files would not fit.
            policy = Policy._of(policy._layer._replace(image=find(policy.image, progress=False).id))
        snapshot = None if recipe.snapshot is None else _self_contained(recipe.snapshot)
        if recipe.workspace is not None:
            if snapshot:
                raise ValueError("a snapshot brings its own files: give a pool a workspace or a snapshot, not both")
            from kidglove.sandbox import workspace_copy

            folder = shares.real_workspace(recipe.workspace)
            snapshot = workspace_copy.take(folder, policy)
            policy = workspace_copy.anchored(policy, folder)
            recipe = recipe._replace(workspace=os.path.abspath(recipe.workspace))
        self.recipe = recipe._replace(setup=commands)
        self._policy, self._snapshot = policy, snapshot
        self._lock = threading.Lock()
        self._is_closed = False
        self._anchor: Runtime | None = None

        with Sandbox(policy=policy, snapshot=snapshot) as first:
            written = first._handle.runtime.context.view.written
            if commands and written:
                raise PolicyError(
                    f"a pool keeps what its setup made in a snapshot, which cannot hold {printable(written[0])}:"
                    " remove that path from filesystem.write, or do without setup"
                )
            for number, command in enumerate(commands, 1):
                if (result := first.run(command, setup=True)).exit_code:
                    raise _setup_failure(number, result, first._handle.runtime)
            if commands:
                self._snapshot = first.snapshot()
            if backend.has_layers and not written:
                self._anchor = self._sibling(first._handle.runtime)  # without the processes that the setup left

    def start(self) -> Runtime:
        anchor = self._living_anchor()
        member = self._sibling(anchor) if anchor else self._afresh()
        member.setup.leave_behind()
        return member

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._anchor:
                self._anchor.close()

    def _living_anchor(self) -> Runtime | None:
        with self._lock:
            if self._is_closed:
                raise SandboxError("the pool's template was replaced")
            if self._anchor and self._anchor.has_ended:
                self._anchor.close()
                self._anchor = self._afresh()
            return self._anchor

    def _sibling(self, of: Runtime) -> Runtime:
        return of.fork(self._snapshot)

    def _afresh(self) -> Runtime:
        box = Sandbox(policy=self._policy, snapshot=self._snapshot)
        box._closer.detach()
        return box._handle.runtime


def _commands(setup: str | Sequence[validation.Command]) -> tuple[validation.Command, ...]:
    if not isinstance(setup, str | list | tuple):
        raise TypeError(f"setup is a command or a list of commands, not {type(setup).__name__}")
    commands = (setup,) if isinstance(setup, str) else tuple(setup)
    for command in commands:
        validation.argv(command)
    return commands


def _self_contained(given: Snapshot | str) -> Snapshot:
    snapshot = found(given)
    if snapshot._workspace or snapshot._needs_workspace:
        raise PolicyError(
            "the snapshot holds changes to a folder of the host, which could change beneath a pool: use"
            " Pool(workspace, setup=...), or a snapshot of a sandbox from such a pool"
        )
    return snapshot


def _setup_failure(number: int, result: Result, runtime: Runtime) -> SandboxError:
    output = runtime.audit.concealed(result.stderr.strip() or result.stdout.strip())
    lines = [printable(line[:_LONGEST_LINE]) for line in output.splitlines()[-_LAST_LINES:]]
    limit = f", at its {result.limit} limit" if result.limit else ""
    headline = f"the pool's setup command {number} ended with exit code {result.exit_code}{limit}"
    return SandboxError("\n  ".join([headline, *lines, *map(str, result.denials[:_LAST_LINES])]))
