"""Where the kernel and the boot snapshots are kept."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kidglove.policy.paths import state_folder


def folder() -> str:
    return os.path.realpath(state_folder("vm", "1"))


def kernel_folder() -> str:
    return f"{folder()}/kernel"


def kernel() -> dict[str, str] | None:
    """Its `release` and `digest`, if one is prepared."""
    found = read_json(f"{kernel_folder()}/kernel.json")
    return found if isinstance(found, dict) and {"release", "digest"} <= found.keys() else None


def read_json(path: str) -> Any:
    """None if it is missing or damaged: all that is kept here can be made again."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (OSError, ValueError):
        return None


@contextmanager
def locked() -> Iterator[None]:
    with open(f"{folder()}/lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
