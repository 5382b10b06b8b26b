"""Getting past the modes that a sandbox left, such as 000, without changing them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from kidglove.storage.workspace_store import WorkspaceStore

T = TypeVar("T")

_are_borrowed = False


def are_borrowed() -> bool:
    """In a user namespace, where owners have other numbers than on disk."""
    return _are_borrowed


def call(function: Callable[..., T], store: WorkspaceStore, *arguments: object) -> T:
    """`function(store, *arguments)`, and once more with rights if it is refused. It must bear being repeated."""
    try:
        return function(store, *arguments)
    except PermissionError:
        if os.geteuid() == 0:
            raise
    from kidglove.storage.layers import privileged

    # The locks go along, so that they last for as long as anything is being written.
    job = (function, store, arguments)
    result: T = privileged.call(_with_rights, job, descriptors=store.locks)
    return result


def _with_rights(*locks_and_job: Any) -> Any:
    global _are_borrowed  # noqa: PLW0603 (this process does nothing else)
    _are_borrowed = True
    function, store, arguments = locks_and_job[-1]
    return function(store, *arguments)
