"""What can be done with a pending change. An id of None stands for the folder's latest."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from kidglove.errors import KidgloveError
from kidglove.host.store import root as store_root
from kidglove.policy.paths import is_within, state_folder
from kidglove.record import Record
from kidglove.storage import workspace_store
from kidglove.storage.changes import applying, flushing, gc, host_rights, migration, patches
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.text import printable
from kidglove.workspace import host_files, steps

_LONGEST_KEPT_NS = 30 * 24 * 3600 * 10**9


class Difference(Record):
    id: str
    sections: list[patches.Section]
    left_out: list[str]
    is_cut_off: bool

    @property
    def patch(self) -> bytes:
        return b"".join(part for _, part, _ in self.sections)


class Applied(Record):
    id: str
    count: int
    left_out: list[str]
    is_still_pending: bool


def difference(workspace: str, id: str | None, *, binary: bool, shown: Sequence[str] | None = None) -> Difference:
    """It works while a sandbox has the change, and then shows that moment."""
    with gc.recovered(workspace) as store:
        return compare(store, store.find(id), binary=binary, shown=shown)


def has_pending(workspace: str) -> bool:
    with gc.recovered(workspace) as store:
        return bool(store.ids())


def compare(store: WorkspaceStore, id: str, *, binary: bool, shown: Sequence[str] | None = None) -> Difference:
    sections, left_out = host_rights.call(_sections, store, id, binary, shown)
    return Difference(id, sections, [printable(line) for line in left_out], flushing.is_cut_off(store.change(id)))


def patch(workspace: str, id: str | None) -> bytes:
    """For `git apply`."""
    return difference(workspace, id, binary=True).patch


def apply(workspace: str, id: str | None, paths: Sequence[str] = ()) -> list[str]:
    """Returns what was left out, and why."""
    return apply_and_report(workspace, id, paths).left_out


def apply_and_report(workspace: str, id: str | None, paths: Sequence[str] = ()) -> Applied:
    if isinstance(paths, str):
        raise KidgloveError(f"paths must be a list: write [{paths!r}]")
    with gc.recovered(workspace) as store:
        inside = within(workspace, paths)
        id = store.find(id)
        store.require(id)
        gc.require_whole(store, id)
        gc.release_reserve(store, id)
        steps.end_all(store.steps)
        try:
            count, left_out = host_rights.call(applying.apply, store, id, inside)
        except OSError as error:
            raise KidgloveError(f"nothing was applied: {printable(str(error))}") from None
        finally:
            gc.recover(store)
        if not count and not left_out:
            gc.settle(store, id)
        gc.sweep(store)
        steps.trim(store.steps)
        return Applied(id, count, [printable(line) for line in left_out], id in store.ids())


def discard(workspace: str, id: str | None) -> str:
    """Returns the change's id."""
    with gc.recovered(workspace) as store:
        id = store.find(id)
        store.require(id)
        gc.discard(store, id)
        return id


def collect() -> int:
    """Remove old steps, empty changes, and the changes of folders long gone. Returns how many."""
    count, top = 0, f"{store_root()}/workspaces"
    for name in {*host_files.names_in(top), *host_files.names_in(f"{state_folder()}/review")}:
        with WorkspaceStore("", f"{top}/{name}") as store:
            try:
                if os.path.isdir(store.version_1):
                    host_rights.call(migration.migrate, store)
                count += _collect(store)
            except (KidgloveError, OSError):
                continue  # It is left as it is, and says why when it is next used.
    return count


def _collect(store: WorkspaceStore) -> int:
    count = 0
    for id in store.ids():
        path = f"{store.change(id)}/change.json"
        store.workspace = workspace_store.load(path)["workspace"]
        is_there = os.path.isdir(store.workspace)
        if is_there:
            gc.recover(store)
        if not os.path.exists(path) or not store.claim(id):
            continue
        if is_there:
            count += not gc.settle(store, id)
        elif time.time_ns() - os.stat(path).st_mtime_ns > _LONGEST_KEPT_NS:
            gc.discard(store, id)
            count += 1
    gc.sweep(store)
    return count + steps.trim(store.steps)


def within(workspace: str, paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Each one relative to the workspace. One that lies outside is refused."""
    return [_relative(os.fsdecode(path), os.fspath(workspace)) for path in paths]


def _relative(path: str, workspace: str) -> str:
    for top in (os.path.realpath(workspace), os.path.abspath(workspace)):
        whole = os.path.normpath(os.path.join(top, path))
        if path and is_within(whole, top):
            return whole[len(top) :].lstrip("/")
    raise KidgloveError(f"'{printable(path)}' is not a path in {printable(workspace)}: see `kidglove diff --stat`")


def _sections(
    store: WorkspaceStore, id: str, binary: bool, shown: Sequence[str] | None
) -> tuple[list[patches.Section], list[str]]:
    return patches.sections(store.change(id), binary=binary, shown=shown)
