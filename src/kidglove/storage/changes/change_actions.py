"""What can be done with a pending change. An id of None stands for the folder's latest."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kidglove.errors import KidgloveError
from kidglove.policy.paths import is_within, state_folder
from kidglove.record import Record
from kidglove.storage.changes import applying, change_store, flushing, gc, host_rights, journal, patches, reverting
from kidglove.storage.changes.change_store import ChangeStore
from kidglove.text import printable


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
    with _store(workspace) as store:
        return compare(store, store.find(id), binary=binary, shown=shown)


def has_pending(workspace: str) -> bool:
    with _store(workspace) as store:
        return bool(store.ids())


def compare(store: ChangeStore, id: str, *, binary: bool, shown: Sequence[str] | None = None) -> Difference:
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
    with _store(workspace) as store:
        inside = within(workspace, paths)
        id = store.find(id)
        store.require(id)
        gc.require_whole(store, id)
        gc.release_reserve(store, id)
        try:
            count, left_out = host_rights.call(_apply, store, id, inside)
        except OSError as error:
            raise KidgloveError(f"nothing was applied: {printable(str(error))}") from None
        finally:
            gc.recover(store)
        if not count and not left_out:
            gc.settle(store, id)
        gc.trim(store)
        return Applied(id, count, [printable(line) for line in left_out], id in store.ids())


def discard(workspace: str, id: str | None) -> str:
    """Returns the change's id."""
    with _store(workspace) as store:
        id = store.find(id)
        store.require(id)
        gc.discard(store, id)
        return id


def time_of_last_apply(workspace: str, id: str | None) -> float:
    """Of the one that `undo` would revert, or 0."""
    with ChangeStore.of(workspace) as store:
        found = [each for each in journal.journals(store.applies) if id is None or each.id == id.lower()]
    return max((int(each.time_ns) / 1e9 for each in found if each.state != journal.KEPT), default=0.0)


def undo(workspace: str, id: str | None = None) -> str:
    """Revert the last apply, of this change or of any, and make it pending again. Returns the change's id."""
    with ChangeStore.of(workspace) as store:
        wanted = [each for each in journal.journals(store.applies) if id is None or each.id == id.lower()]
        gc.recover(store)
        if wanted and wanted[-1].state not in (journal.DONE, journal.KEPT, journal.APPLIED):
            return wanted[-1].id  # It was interrupted, and is now reverted. The one before it was not meant.
        done = [each for each in journal.journals(store.applies) if each.state == journal.DONE]
        done = [each for each in done if id is None or each.id == id.lower()]
        if not done:
            which = "" if id is None else f" of {printable(id)}"
            raise KidgloveError(f"there is no apply{which} to undo in {printable(store.workspace)}")
        if done[-1].id in store.ids():
            store.require(done[-1].id)
            gc.require_whole(store, done[-1].id)
        try:
            host_rights.call(_begin_undo, store, done[-1].folder)
        except OSError as error:
            raise KidgloveError(f"nothing was undone: {printable(str(error))}") from None
        gc.recover(store)
        return done[-1].id


def collect() -> int:
    """Remove old applies, empty changes, and the changes of folders long gone. Returns how many."""
    count, top = 0, state_folder("review")
    for name in os.listdir(top):
        with ChangeStore("", f"{top}/{name}") as store:
            try:
                count += _collect(store)
            except (KidgloveError, OSError):
                continue  # It is left as it is, and says why when it is next used.
    return count


def _collect(store: ChangeStore) -> int:
    count = 0
    for id in store.ids():
        path = f"{store.change(id)}/change.json"
        store.workspace = change_store.load(path)["workspace"]
        is_there = os.path.isdir(store.workspace)
        if is_there:
            gc.recover(store)
        if not os.path.exists(path) or not store.claim(id):
            continue
        if is_there:
            count += not gc.settle(store, id)
        elif time.time_ns() - os.stat(path).st_mtime_ns > gc.LONGEST_KEPT_NS:
            gc.discard(store, id)
            count += 1
    return count + gc.trim(store)


@contextmanager
def _store(workspace: str) -> Iterator[ChangeStore]:
    with ChangeStore.of(workspace) as store:
        gc.recover(store)
        yield store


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
    store: ChangeStore, id: str, binary: bool, shown: Sequence[str] | None
) -> tuple[list[patches.Section], list[str]]:
    return patches.sections(store.change(id), binary=binary, shown=shown)


def _apply(store: ChangeStore, id: str, paths: list[str]) -> tuple[int, list[str]]:
    gc.conclude(store)  # an attempt that lacked the rights
    return applying.apply(store, id, paths)


def _begin_undo(store: ChangeStore, folder: str) -> None:
    reverting.begin_undo(store, journal.Journal(folder).load())
