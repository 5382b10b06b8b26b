"""Putting the host back as a journal found it. Each function can be run again after being interrupted."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from itertools import takewhile

from kidglove.errors import KidgloveError
from kidglove.storage.changes import baseline, change_store, commits, file_nodes, flushing, git_parts
from kidglove.storage.changes.applying import listed
from kidglove.storage.changes.change_store import ChangeStore
from kidglove.storage.changes.journal import KEPT, UNDOING, Journal, Step
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, join, parent_of


def begin_undo(store: ChangeStore, journal: Journal) -> None:
    """Recovering the store then carries it out."""
    with Tree(store.workspace) as host:
        _follow_indexes(host, journal)
        paths = {step.path for step in journal.steps}
        conflicts = [found for step in journal.steps for found in _conflicts(host, step, paths)]
    if conflicts:
        raise KidgloveError(
            f"nothing was undone, since the host's files are no longer as they were applied:\n"
            f"{listed(list(dict.fromkeys(conflicts)))}\nPut those back or move them away, then try again"
        )
    journal.advance(UNDOING)


def _follow_indexes(host: Tree, journal: Journal) -> None:
    """One that the host's git has only refreshed is still as it was applied."""
    for number, step in enumerate(journal.steps):
        path, after = step.path, step.after
        status = host.look(path) if path in journal.staged else None
        if after and status and stat.S_ISREG(status.st_mode) and git_parts.staged(host, path) == journal.staged[path]:
            now = after._replace(mode=status.st_mode, content=host.content(path, status))
            journal.steps[number] = step._replace(after=now)
            journal.save()


def finish_undo(store: ChangeStore, journal: Journal) -> None:
    folder = store.change(journal.id)
    if not os.path.exists(f"{folder}/change.json"):
        store.create(journal.id, journal.constraints)
    os.utime(f"{folder}/change.json")  # It is the latest again.
    with Tree(store.workspace) as host, Tree(folder) as change:
        shows_host = {"": True}
        for step in journal.steps:
            if _shows_host(change, parent_of(step.path), shows_host) and file_nodes.is_at(host, step.path, step.after):
                _copy_up(host, change, step.path)
        for top, range in journal.commits.items():
            packs = f"{top}/objects/pack"
            if is_folder(host.look(packs)):
                _copy_up(host, change, packs)
            if is_folder(change.look(f"upper/{packs}")):
                commits.pack(f"{store.workspace}/{top}", range, f"{folder}/upper/{packs}")
    flushing.flush_all(folder)
    flushing.flush_names(store.changes)
    roll_back(store, journal)


def roll_back(store: ChangeStore, journal: Journal) -> None:
    """A path that is as neither side of its step says was edited since the interruption, and is left alone."""
    with Tree(store.workspace) as host, Tree(journal.folder) as copies:
        for draft in dict.fromkeys(journal.draft_for(step.path) for step in journal.steps):
            file_nodes.remove(host, draft)
        for step in reversed(journal.steps):
            if step.after and (step.before is None or step.before.is_folder != step.after.is_folder):
                _take_away(host, step)
        restored = [step for number, step in enumerate(journal.steps) if _restore(journal, host, copies, number)]
        for step in reversed(restored):
            status = host.look(step.path)
            if status and step.before and step.before.is_folder and not _has_metadata(status, step.before):
                file_nodes.set_metadata(host, step.path, step.before)
        for path, times in journal.folder_times.items():
            status = host.look(path)
            if status and is_folder(status) and status.st_mtime_ns != times[1]:
                with suppress(PermissionError):  # Another user's folder may be writable, but its times are not.
                    file_nodes.set_times(host, path, times)
        flushing.flush(host, (step.path for step in journal.steps))
    if journal.id in store.ids():
        baseline.settle(store.change(journal.id), [step.path for step in restored])
    if len(restored) == len(journal.steps):
        change_store.drop(journal.folder)
    else:
        journal.advance(KEPT)


def _conflicts(host: Tree, step: Step, paths: set[str]) -> list[tuple[str, str]]:
    path, after = step.path, step.after
    status = host.look(path)
    if not file_nodes.is_at(host, path, after):
        return [(path, "vanished" if status is None else "changed" if after else "appeared")]
    if parent_of(path) not in paths and not is_folder(host.look(parent_of(path))):
        return [(parent_of(path), "vanished")]
    if status and after and after.is_folder:
        if (status.st_mode ^ after.mode) & ~stat.S_ISGID:
            return [(path, "changed")]
        if not (step.before and step.before.is_folder):
            return [(join(path, name), "appeared") for name in host.names(path) if join(path, name) not in paths]
    return []


def _shows_host(change: Tree, folder: str, known: dict[str, bool]) -> bool:
    """Whether a sandbox sees the host's files in this folder. If not, reverting them changes nothing for it."""
    if folder not in known:
        for path in reversed((folder, *folders_above(folder))):
            if path not in known:
                status = change.look(f"upper/{path}")
                is_open = status is None or (is_folder(status) and not change.is_opaque(f"upper/{path}"))
                known[path] = is_open and known[parent_of(path)]
    return known[folder]


def _copy_up(host: Tree, change: Tree, path: str) -> None:
    """With the folders above it, as an overlay does."""
    absent = list(takewhile(lambda each: change.look(f"upper/{each}") is None, (path, *folders_above(path))))
    for each in reversed(absent):
        _copy_one_up(host, change, each)


def _copy_one_up(host: Tree, change: Tree, path: str) -> None:
    file_nodes.remove(change, "draft")
    if status := host.look(path):
        node = file_nodes.describe(status, host.content(path, status))
        file_nodes.draft(change, "draft", node, host, path)
        if node.is_folder:
            file_nodes.set_metadata(change, "draft", node)
    else:
        os.mknod("draft", stat.S_IFCHR, 0, dir_fd=change.at("draft")[0])  # a whiteout, which anyone may make
    top = os.dup(change.at("draft")[0])
    try:
        parent, name = change.at(f"upper/{path}")
        os.rename("draft", name, src_dir_fd=top, dst_dir_fd=parent)
    finally:
        os.close(top)


def _take_away(host: Tree, step: Step) -> None:
    try:
        if file_nodes.is_at(host, step.path, step.after):
            file_nodes.remove(host, step.path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise


def _restore(journal: Journal, host: Tree, copies: Tree, number: int) -> bool:
    step = journal.steps[number]
    if file_nodes.is_at(host, step.path, step.before):
        return True
    is_free = host.look(step.path) is None or file_nodes.is_at(host, step.path, step.after)
    if step.before is None or not is_free or not is_folder(host.look(parent_of(step.path))):
        return False
    journal.put(host, step.path, step.before, copies, str(number))
    return True


def _has_metadata(status: os.stat_result, node: file_nodes.Node) -> bool:
    return status.st_mode == node.mode and node.times is not None and status.st_mtime_ns == node.times[1]
