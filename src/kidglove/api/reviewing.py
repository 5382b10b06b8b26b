"""Turning a running sandbox's layers into a pending change, which is what `diff` and `apply` work on."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kidglove.api.state import WORKSPACE
from kidglove.errors import PolicyError
from kidglove.layers.snapshots import flatten
from kidglove.review import actions
from kidglove.review.pending import Pending

if TYPE_CHECKING:
    from kidglove.api.core import Core
    from kidglove.api.requests import Path


def diff(core: Core) -> bytes:
    workspace, change = _set_down(core)
    if change is None:
        return b""
    try:
        return actions.patch(workspace, change)
    finally:
        actions.discard(workspace, change)


def apply(core: Core, paths: Sequence[Path]) -> list[str]:
    chosen = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]
    workspace, change = _set_down(core)
    core.close()  # Changing a folder beneath a mounted layer is undefined.
    return actions.apply(workspace, change, chosen) if change else []


def _set_down(core: Core) -> tuple[str, str | None]:
    """The workspace, and the id of the change unless it is empty."""
    workspace = core.origin.folder
    if not (workspace and core.origin.review):
        raise PolicyError("only review mode keeps changes apart from the host's files: Sandbox(workspace, review=True)")
    snapshot = core.snapshot(None)
    pending = Pending.open(workspace, fresh=True)
    try:
        pending.begin(core.policy, core.covered_paths(), core.began_ns)
        flatten(snapshot, WORKSPACE, f"{pending.folder}/upper")
    finally:
        count = pending.end()
    return workspace, pending.id if count else None
