"""What a pool's sandboxes are made from."""

import os
import threading
from collections.abc import Sequence

from kidglove.backends.registry import backend_for
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import shares
from kidglove.policy.model import Policy
from kidglove.record import Record
from kidglove.sandbox import validation, workspace_copy
from kidglove.sandbox.local.handle import LocalHandle, checked_policy
from kidglove.sandbox.local.origin import found, needs_layers
from kidglove.sandbox.results import Result
from kidglove.sandbox.sandbox import Sandbox, local_handle_of
from kidglove.storage.images.image_store import find
from kidglove.storage.layers.snapshots import Snapshot
from kidglove.text import printable

_LAST_LINES = 10
_LONGEST_LINE = 300


class Recipe(Record):
    workspace: validation.Path | None
    policy: Policy | None
    snapshot: Snapshot | str | None
    setup: str | Sequence[validation.Command]


class Template:
    """It keeps one idle sandbox, whose scan of the host and whose secrets the entries share.

    Where the host's files are written, or there are no layers, nothing can be shared: each entry starts afresh.
    """

    def __init__(self, recipe: Recipe) -> None:
        policy = checked_policy(recipe.policy)
        commands = _commands(recipe.setup)
        backend = backend_for(policy)
        for feature, is_used in (("workspace", recipe.workspace is not None), ("setup", commands)):
            if is_used and not backend.has_layers:
                raise PolicyError(f"a pool's {feature} {needs_layers(backend)}")
        if policy.image and backend.has_layers:
            # Its name may later lead to another image, which the template's files would not fit.
            policy = Policy._of(policy._layer._replace(image=find(policy.image, progress=False).id))
        snapshot = None if recipe.snapshot is None else self_contained(recipe.snapshot)
        if recipe.workspace is not None:
            if snapshot:
                raise ValueError("a snapshot brings its own files: give a pool a workspace or a snapshot, not both")
            folder = shares.real_workspace(recipe.workspace)
            snapshot = workspace_copy.take(folder, policy)
            policy = workspace_copy.anchored(policy, folder)
            recipe = recipe._replace(workspace=os.path.abspath(recipe.workspace))
        self.recipe = recipe._replace(setup=commands)
        self.policy, self.snapshot = policy, snapshot
        self._lock = threading.Lock()
        self._is_closed = False
        self._anchor: LocalHandle | None = None

        with Sandbox(policy=policy, snapshot=snapshot) as first:
            written = local_handle_of(first).runtime.context.view.written
            if commands and written:
                raise PolicyError(
                    f"a pool keeps what its setup made in a snapshot, which cannot hold {printable(written[0])}:"
                    " remove that path from filesystem.write, or do without setup"
                )
            for number, command in enumerate(commands, 1):
                if (result := first.run(command, setup=True)).exit_code:
                    raise _setup_failure(number, result, local_handle_of(first))
            if commands:
                self.snapshot = first.snapshot()
            if backend.has_layers and not written:
                # without the processes that the setup left
                self._anchor = local_handle_of(first).sibling(self.snapshot)

    def start(self) -> LocalHandle:
        anchor = self._living_anchor()
        entry = anchor.sibling(self.snapshot) if anchor else self._afresh()
        entry.runtime.setup.leave_behind()
        return entry

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._anchor:
                self._anchor.close()

    def _living_anchor(self) -> LocalHandle | None:
        with self._lock:
            if self._is_closed:
                raise SandboxError("the pool's template was replaced")
            if self._anchor and self._anchor.ended:
                self._anchor.close()
                self._anchor = self._afresh()
            return self._anchor

    def _afresh(self) -> LocalHandle:
        return LocalHandle.open(policy=self.policy, snapshot=self.snapshot)


def _commands(setup: str | Sequence[validation.Command]) -> tuple[validation.Command, ...]:
    if not isinstance(setup, str | list | tuple):
        raise TypeError(f"setup is a command or a list of commands, not {type(setup).__name__}")
    commands = (setup,) if isinstance(setup, str) else tuple(setup)
    for command in commands:
        validation.argv(command)
    return commands


def self_contained(given: Snapshot | str) -> Snapshot:
    snapshot = found(given)
    if snapshot._workspace or snapshot._needs_workspace:
        raise PolicyError(
            "the snapshot holds changes to a folder of the host, which could change beneath a pool: use"
            " Pool(workspace, setup=...), or a snapshot of a sandbox from such a pool"
        )
    return snapshot


def _setup_failure(number: int, result: Result, handle: LocalHandle) -> SandboxError:
    output = handle.runtime.audit.concealed(result.stderr.strip() or result.stdout.strip())
    lines = [printable(line[:_LONGEST_LINE]) for line in output.splitlines()[-_LAST_LINES:]]
    limit = f", at its {result.limit} limit" if result.limit else ""
    headline = f"the pool's setup command {number} ended with exit code {result.exit_code}{limit}"
    return SandboxError("\n  ".join([headline, *lines, *map(str, result.denials[:_LAST_LINES])]))
