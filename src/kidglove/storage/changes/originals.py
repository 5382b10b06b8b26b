"""Copies of the host's files as the sandbox found them, with which both sides' edits can be merged."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from contextlib import suppress

from kidglove.host import nodes
from kidglove.storage.changes.tree import Tree, digest
from kidglove.workspace import host_files

LARGEST = 1 << 20


def keep(folder: str, host: Tree, path: str, status: os.stat_result) -> str:
    """As `Tree.content`. A small file is also copied, if there is room."""
    if stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST:
        draft = f"{folder}/originals/{os.urandom(8).hex()}"
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(f"{folder}/originals", 0o700)
            with host.open(path) as source, open(draft, "xb+") as copy:
                nodes.copy_data(source.fileno(), copy.fileno())
                content = digest(copy.fileno())
            os.rename(draft, f"{folder}/originals/{content}")
            return content
    return host.content(path, status)


def read(folder: str, content: str) -> bytes | None:
    """None if there is no copy, or a crash has cut it short."""
    with suppress(OSError), open(f"{folder}/originals/{content}", "rb") as file:
        return file.read() if digest(file.fileno()) == content and not file.seek(0) else None
    return None


def keep_only(folder: str, contents: Collection[str]) -> None:
    for name in host_files.names_in(f"{folder}/originals"):
        if name not in contents:
            host_files.remove(f"{folder}/originals/{name}")
