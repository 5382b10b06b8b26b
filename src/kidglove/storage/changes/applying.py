"""Bringing a change over to the host."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from kidglove.errors import KidgloveError
from kidglove.policy.paths import is_within
from kidglove.storage.changes import baseline, change_store, commits, file_nodes, flushing, git_parts
from kidglove.storage.changes.change_store import ChangeStore
from kidglove.storage.changes.compare import SET_ID, Comparison, Pair, left_out
from kidglove.storage.changes.file_nodes import Node
from kidglove.storage.changes.journal import APPLIED, APPLYING, DONE, Journal, Step
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, parent_of
from kidglove.text import printable

_MOST_LISTED = 20


def apply(store: ChangeStore, id: str, paths: Sequence[str]) -> tuple[int, list[str]]:
    """How many paths were applied, and what was left out. Recovering the store then finishes it, or rolls it back."""
    baseline.settle(store.change(id))
    with Comparison(store.change(id)) as comparison:
        chosen = _choose(comparison.changes, paths)
        pairs = [pair for pair in chosen if not pair.exclusion and git_parts.kind_of(pair.path) != git_parts.OBJECT]
        if conflicts := [(pair.path, how) for pair in pairs if (how := baseline.conflict(comparison, pair))]:
            raise KidgloveError(
                f"nothing was applied, since the host's files are no longer as the sandbox saw them:\n"
                f"{listed(conflicts)}\nApply other paths by name, merge `kidglove diff` by hand, or discard the change"
            )
        said = left_out(chosen) + comparison.baseline.get("remarks", [])
        with commits.delivering(comparison, chosen) as new_commits:
            if not pairs:
                return 0, said
            journal = Journal.start(store.applies, id)
            journal.commits = new_commits
            _prepare(journal, comparison, pairs)
            flushing.flush_all(journal.folder)
            journal.advance(APPLYING)
            _write(journal, comparison, pairs)
            flushing.flush(comparison.host, (pair.path for pair in pairs))
            journal.advance(APPLIED)
    return len(pairs), said


def finish(store: ChangeStore, journal: Journal) -> None:
    """Take what was applied out of the change."""
    folder = store.change(journal.id)
    if os.path.exists(folder):
        with Tree(store.workspace) as host, Tree(f"{folder}/upper") as upper:
            for path in (step.path for step in journal.steps if step.after):
                made, own = host.look(path), upper.look(path)
                if made and own and (bits := (made.st_mode ^ own.st_mode) & SET_ID):
                    upper.chmod(path, stat.S_IMODE(own.st_mode) ^ bits)
        if not baseline.settle(folder, [step.path for step in journal.steps]):
            change_store.drop(folder)
    journal.advance(DONE)


def listed(conflicts: list[tuple[str, str]]) -> str:
    lines = [f"  {printable(path)}: {how}" for path, how in conflicts[:_MOST_LISTED]]
    return "\n".join(lines + [f"  and {len(conflicts) - _MOST_LISTED:,} more"] * (len(conflicts) > _MOST_LISTED))


def _choose(changes: list[Pair], paths: Sequence[str]) -> list[Pair]:
    """With a path come what it holds, and the new folders above it."""
    if not paths or "" in paths:
        return changes
    for path in paths:
        if not any(is_within(pair.path, path) for pair in changes):
            raise KidgloveError(f"the change has nothing to apply at {printable(path)}: see `kidglove diff --stat`")
    named = {git_parts.split(path)[0] or path for path in paths}  # A repository comes whole.
    above = {folder for path in paths for folder in folders_above(path)}
    return [
        pair
        for pair in changes
        if not named.isdisjoint((pair.path, *folders_above(pair.path)))
        or (pair.path in above and is_folder(pair.new) and not is_folder(pair.old))
    ]


def _prepare(journal: Journal, comparison: Comparison, pairs: list[Pair]) -> None:
    host = comparison.host
    journal.constraints = comparison.constraints
    for number, pair in enumerate(pairs):
        before = None
        if pair.old and stat.S_ISREG(pair.old.st_mode):
            with host.open(pair.path) as file:
                before = file_nodes.describe(
                    pair.old, file_nodes.copy(file, f"{journal.folder}/{number}"), host.attributes(pair.path)
                )
        elif pair.old:
            before = file_nodes.describe(pair.old, host.content(pair.path, pair.old), host.attributes(pair.path))
        journal.steps.append(Step(pair.path, before, _outcome(comparison.upper, pair, before)))
        if git_parts.is_index(pair.path) and pair.new and not is_folder(pair.new):
            journal.staged[pair.path] = git_parts.staged(comparison.upper, pair.path)
    for folder in dict.fromkeys(parent_of(pair.path) for pair in pairs):
        if (status := host.look(folder)) and is_folder(status):
            journal.folder_times[folder] = [status.st_atime_ns, status.st_mtime_ns]
    journal.save()


def _outcome(upper: Tree, pair: Pair, before: Node | None) -> Node | None:
    if pair.new is None:
        return None
    node = file_nodes.describe(pair.new, upper.content(pair.path, pair.new))._replace(mode=pair.mode)
    if before is None or stat.S_IFMT(before.mode) != stat.S_IFMT(node.mode):
        return node
    # An edit is dated now, or `make` would take what the host built since the run for up to date.
    attributes = {key: value for key, value in before.attributes.items() if key != "security.capability"}
    return node._replace(owner=before.owner, attributes=attributes, times=node.times if pair.same_content else None)


def _write(journal: Journal, comparison: Comparison, pairs: list[Pair]) -> None:
    host = comparison.host
    steps = list(zip(pairs, journal.steps, strict=True))
    for pair, step in reversed(steps):
        if step.before and (step.after is None or step.after.is_folder != step.before.is_folder):
            _confirm(host, pair.path, pair.old)
            file_nodes.remove(host, pair.path)
            pair.old = None
    for pair, step in steps:
        if step.after and not is_folder(pair.old):
            _confirm(host, pair.path, pair.old)
            journal.put(host, pair.path, step.after, comparison.upper, pair.path)
    for pair, step in reversed(steps):
        if step.after and step.after.is_folder:
            made = host.look(pair.path) if pair.old is None else None
            inherited = made.st_mode & stat.S_ISGID if made else 0
            file_nodes.set_metadata(host, pair.path, step.after._replace(mode=step.after.mode | inherited))


def _confirm(host: Tree, path: str, expected: os.stat_result | None) -> None:
    """Once more at the last moment, since making the copies took time."""
    found = host.look(path)
    if found and expected:
        if (is_folder(found) and is_folder(expected)) or baseline.is_unchanged(baseline.stamp(expected), found):
            return
    elif not found and not expected:
        return
    raise KidgloveError(f"nothing was applied, since {printable(path)} changed on the host just now: try again")
