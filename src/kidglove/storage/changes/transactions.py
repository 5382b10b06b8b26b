"""A step that moves files between a pending change and the host. It happens wholly or not at all.

From before its first write until the change is in order again, the store has a link to it. Each function can be run
again after being interrupted.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from kidglove.storage import workspace_store
from kidglove.storage.changes import baseline, flushing, host_rights
from kidglove.storage.changes.compare import SET_ID
from kidglove.storage.changes.tree import Tree
from kidglove.storage.planning import Plan
from kidglove.storage.restoring import Restoring, draft_name, opened_up
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.workspace import host_files, steps
from kidglove.workspace.steps import Journal, StoredStep


@contextmanager
def begun(
    store: WorkspaceStore, kind: str, command: str, records: Sequence[tuple[int | str, ...]]
) -> Iterator[Journal]:
    """`conclude` must follow, whatever happens."""
    with closing(Journal(store.steps, kind, command)) as journal:
        journal.write(*records)
        os.symlink(os.path.basename(journal.folder), store.unfinished)
        flushing.flush_names(store.folder)
        yield journal


def carry_out(store: WorkspaceStore, plan: Plan, journal: Journal, *last: tuple[str, ...]) -> None:
    restoring = Restoring(plan, journal, keeps_owners=not host_rights.are_borrowed())
    restoring.keep_present(with_results=True)
    flushing.flush_all(journal.folder)
    flushing.flush_names(store.steps)
    restoring.write()
    _flush_host(store, plan)
    restoring.finish(*last)
    journal.note_size()


def conclude(store: WorkspaceStore) -> None:
    """Roll back a step that was cut off, and take out of its change what the host has now."""
    if not os.path.islink(store.unfinished):
        return
    step = StoredStep(f"{store.steps}/{os.readlink(store.unfinished)}")
    is_void = not step.is_done and _roll_back(store, step)
    for id in {each[0] for each in step.pending}.intersection(store.ids()):
        paths = [path for each in step.pending if each[0] == id for path in each[2]]
        states = steps.States()
        ours = [path[len(store.workspace) + 1 :] for path in paths if _is_as_left(step, path, states)]
        if step.is_done and step.kind != steps.UNDO:
            _drop_set_id(store, id, ours)
        # A redo can bring back more than the change has, which must then be merged into it.
        if not baseline.settle(store.change(id), [] if step.is_done and step.kind == steps.REDO else ours):
            workspace_store.drop(store.change(id))
    if is_void:
        steps.remove(step.folder)
    os.unlink(store.unfinished)


def _roll_back(store: WorkspaceStore, step: StoredStep) -> bool:
    """False if a path was edited meanwhile. That is left alone, and the step then stays, with its old content."""
    plan = Plan(force=False)
    with opened_up(plan, step.changes):
        for folder in set(map(os.path.dirname, step.changes)):
            host_files.remove(f"{folder}/{draft_name(step.id)}")
        plan.take_back(step, step.changes)
        plan.leave_conflicts()
        plan.finish()
        plan.leave_conflicts()
        restoring = Restoring(plan, step, keeps_owners=not host_rights.are_borrowed())
        restoring.write()
        _flush_host(store, plan)
        restoring.release_copies()
    return not plan.conflicts


def _is_as_left(step: StoredStep, path: str, states: steps.States) -> bool:
    """If not, the person has edited it since, and that must still count as a conflict."""
    change = step.changes.get(path)
    left = change and (change.after if step.is_done else change.before)
    return not left or left.is_like(states[path]) or (left.is_folder and states[path].is_folder)


def _drop_set_id(store: WorkspaceStore, id: str, paths: list[str]) -> None:
    """They were applied without it, and would otherwise differ for ever."""
    with Tree(store.workspace) as host, Tree(f"{store.change(id)}/upper") as upper:
        for path in paths:
            made, own = host.look(path), upper.look(path)
            if made and own and (bits := (made.st_mode ^ own.st_mode) & SET_ID):
                upper.chmod(path, stat.S_IMODE(own.st_mode) ^ bits)


def _flush_host(store: WorkspaceStore, plan: Plan) -> None:
    top = f"{store.workspace}/"
    with Tree(store.workspace) as host:
        flushing.flush(host, (path[len(top) :] for path in plan.wanted if path.startswith(top)))
