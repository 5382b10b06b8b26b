"""`diff` and `apply` for a running sandbox, by way of a snapshot of its layers."""

import os
from collections.abc import Sequence
from typing import Any

from kidglove.errors import PolicyError
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.local.state import WORKSPACE
from kidglove.sandbox.validation import Path
from kidglove.storage.changes import adopting, change_actions, constraints


def diff(runtime: Runtime) -> bytes:
    workspace = _reviewed(runtime)
    return adopting.patch(runtime.snapshot(None), _constraints(runtime, workspace), _noted(runtime))


def apply(runtime: Runtime, paths: Sequence[Path]) -> list[str]:
    workspace = _reviewed(runtime)
    chosen = change_actions.within(workspace, [paths] if isinstance(paths, str | os.PathLike) else paths)
    snapshot, state = runtime.snapshot(None), runtime.state
    stages = [(snapshot, state.began_ns)]
    if state.start and state.start._layers(WORKSPACE):
        stages.insert(0, (state.start, state.start._since_ns))
    change = adopting.keep(stages, _constraints(runtime, workspace), _noted(runtime))
    runtime.close()  # Changing a folder beneath a mounted layer is undefined.
    return change_actions.apply(workspace, change, [path or "." for path in chosen]) if change else []


def _noted(runtime: Runtime) -> str | None:
    return runtime.state.noting.folder if runtime.state.noting else None


def _reviewed(runtime: Runtime) -> str:
    if not (runtime.origin.folder and runtime.origin.review):
        raise PolicyError("only review mode keeps changes apart from the host's files: Sandbox(workspace, review=True)")
    return runtime.origin.folder


def _constraints(runtime: Runtime, workspace: str) -> dict[str, Any]:
    return constraints.extended(constraints.initial(workspace), runtime.policy, runtime.protected_paths())
