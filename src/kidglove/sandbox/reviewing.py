"""`diff` and `apply` for a running sandbox, by way of a snapshot of its layers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kidglove.errors import PolicyError
from kidglove.sandbox.state import WORKSPACE
from kidglove.storage.changes import actions, adopting, constraints

if TYPE_CHECKING:
    from kidglove.sandbox.core import Core
    from kidglove.sandbox.requests import Path


def diff(core: Core) -> bytes:
    workspace = _reviewed(core)
    return adopting.patch(core.snapshot(None), _terms(core, workspace))


def apply(core: Core, paths: Sequence[Path]) -> list[str]:
    workspace = _reviewed(core)
    chosen = actions.within(workspace, [paths] if isinstance(paths, str | os.PathLike) else paths)
    snapshot, state = core.snapshot(None), core.state
    stages = [(snapshot, state.began_ns)]
    if state.start and state.start._layers(WORKSPACE):
        stages.insert(0, (state.start, state.start._since_ns))
    change = adopting.keep(stages, _terms(core, workspace))
    core.close()  # Changing a folder beneath a mounted layer is undefined.
    return actions.apply(workspace, change, [path or "." for path in chosen]) if change else []


def _reviewed(core: Core) -> str:
    if not (core.origin.folder and core.origin.review):
        raise PolicyError("only review mode keeps changes apart from the host's files: Sandbox(workspace, review=True)")
    return core.origin.folder


def _terms(core: Core, workspace: str) -> dict[str, Any]:
    return constraints.extended(constraints.initial(workspace), core.policy, core.covered_paths())
