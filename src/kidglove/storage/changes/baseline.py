"""What the host had when the sandbox changed a path, so that a later change on the host is noticed.

A note is None for a path that was absent, `DURING_RUN`, or [mode, inode, size, mtime, ctime, digest].
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kidglove.host import nodes
from kidglove.host.nodes import State
from kidglove.storage import workspace_store
from kidglove.storage.changes import git_parts, git_refs, originals
from kidglove.storage.changes.compare import EARLY, Comparison, Pair
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, parent_of
from kidglove.storage.merging import merge
from kidglove.workspace import host_files

Note = list[Any] | str | None

DURING_RUN = "during the run"


def settle(folder: str, renewed: Collection[str] = ()) -> int:
    """Note the paths that are new in the change, and count those that differ. `renewed` are ones we just wrote.

    What the host has changed since is merged into the change, where that is clean.
    """
    with Comparison(folder) as comparison:
        notes, idle = _notes(comparison, frozenset(renewed))
        cleared = {pair.path for pair in comparison.pairs if pair.clears and pair.path in notes}
        comparison.baseline |= {"paths": notes, "cleared": sorted(cleared)}
        workspace_store.save(f"{folder}/baseline.json", comparison.baseline)
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/{EARLY}")
        for pair in idle:
            _prune(comparison, pair)
        caught_up = _catch_up(comparison, renewed)
        if caught_up is not None or comparison.constraints.get("commits"):
            workspace_store.save(f"{folder}/baseline.json", comparison.baseline)
        if caught_up is None:
            originals.keep_only(folder, {note[5] for note in notes.values() if isinstance(note, list)})
            return len(comparison.changes)
    return settle(folder, caught_up)


def _notes(comparison: Comparison, renewed: frozenset[str]) -> tuple[dict[str, Note], list[Pair]]:
    """And the topmost paths that the change does not need."""
    folder, host, since_ns = comparison.folder, comparison.host, comparison.constraints["since_ns"]
    known, cleared = comparison.baseline["paths"], set(comparison.baseline["cleared"])
    early = comparison.early
    needed = {""}
    for pair in comparison.changes:
        path = pair.path
        while path not in needed:
            needed.add(path)
            path = parent_of(path)
    notes: dict[str, Note] = {}
    idle, moved_in, absent = [], set(), set()
    for pair in comparison.pairs:
        path, parent = pair.path, parent_of(pair.path)
        if is_folder(pair.old) and (parent in moved_in or was_moved_in(host, path, since_ns)):
            moved_in.add(path)
        if path not in known and (parent in absent or early.get(path, "") is None):
            absent.add(path)
        if path not in needed and not (pair.shadowed and parent in notes):
            idle += [pair] * (parent in needed)
        elif path in renewed:
            notes[path] = note_of(folder, host, pair)
        elif path in known:
            notes[path] = known[path]
        elif parent in cleared or path in absent:
            notes[path] = None  # All that a folder held was noted when it was deleted.
        elif path in early:
            notes[path] = early[path]
        elif changed_since(host, comparison.upper, pair, since_ns) or (
            parent in moved_in and pair.old and pair.differs
        ):
            notes[path] = DURING_RUN
        else:
            notes[path] = note_of(folder, host, pair)
    return notes, idle


def _catch_up(comparison: Comparison, renewed: Collection[str]) -> list[str] | None:
    """Returns the paths that it made, or None if it did nothing."""
    notes, has_acted = comparison.baseline["paths"], False
    made: list[str] = []
    first_names: dict[object, str] = {}
    for pair in comparison.changes:
        if (content := merged(comparison, pair)) is not None and pair.old:
            note, now = note_of(comparison.folder, comparison.host, pair), comparison.host.look(pair.path)
            if now and is_unchanged(stamp(pair.old), now):
                first = first_names.setdefault((pair.new and pair.new.st_ino, hash(content)), pair.path)
                _rewrite(comparison, pair, content, first)
                notes[pair.path], has_acted = note, True
    found = git_refs.of_change(comparison) if comparison.constraints.get("commits") else []
    fresh = {git_parts.split(path)[0] for path in renewed}
    noted = comparison.baseline.get("references", {})
    comparison.baseline["references"] = {each.top: noted[each.top] for each in found if each.top in noted}
    for each in found:
        conflicts = conflicts_in(comparison, each)
        if each.top in fresh:
            comparison.baseline["references"][each.top] = each.base = dict(each.hosts)
        each.note(conflicts)
        if each.has_diverged(conflicts):
            kept = each.kept_aside()
            comparison.baseline["remarks"] = [each.remark(kept)] * bool(kept or each.written)
            made += each.set_aside(kept)
            has_acted = True
        else:
            for pair in map(each.pairs.__getitem__, conflicts):
                notes[pair.path] = note_of(comparison.folder, comparison.host, pair)
    return made if has_acted else None


def conflicts_in(comparison: Comparison, repository: git_refs.GitRefs) -> set[str]:
    return {name for name, pair in repository.pairs.items() if conflict(comparison, pair)}


def merged(comparison: Comparison, pair: Pair) -> bytes | None:
    """The file with both sides' edits, if the host has changed it and they are far enough apart."""
    note, old, new = comparison.baseline["paths"].get(pair.path, comparison.early.get(pair.path)), pair.old, pair.new
    if not (isinstance(note, list) and note[5] and old and new) or pair.exclusion or is_unchanged(note, old):
        return None
    are_small = all(stat.S_ISREG(each.st_mode) and each.st_size <= originals.LARGEST for each in (old, new))
    if not are_small or note[0] != old.st_mode or git_parts.split(pair.path)[0]:
        return None
    base, hosts = originals.read(comparison.folder, note[5]), comparison.host.read(pair.path, originals.LARGEST)
    return None if base in (None, hosts) else merge(base or b"", hosts, comparison.upper.read(pair.path, new.st_size))


def _rewrite(comparison: Comparison, pair: Pair, content: bytes, first_name: str) -> None:
    """If this is cut off before the new note is saved, the same merge is made again."""
    assert pair.new
    state = State.from_status(pair.new)
    state.modified = 0
    host_files.remove(f"{comparison.folder}/draft")
    if first_name != pair.path:
        parent, name = comparison.upper.at(first_name)
        os.link(name, f"{comparison.folder}/draft", src_dir_fd=parent, follow_symlinks=False)
    else:
        with open(nodes.create_file(None, f"{comparison.folder}/draft"), "wb", buffering=0) as file:
            nodes.fill(file.fileno(), state, content)
            os.fsync(file.fileno())
    parent, name = comparison.upper.at(pair.path)
    os.rename(f"{comparison.folder}/draft", name, dst_dir_fd=parent)
    os.fsync(folder := comparison.upper.open_folder(parent_of(pair.path)))
    os.close(folder)


def conflict(comparison: Comparison, pair: Pair) -> str | None:
    """What happened on the host, if anything did."""
    note, old = comparison.baseline["paths"].get(pair.path), pair.old
    if note is None:
        return "appeared" if old else None
    if old is None:
        return "vanished"
    if note == DURING_RUN or note[0] != old.st_mode:
        return "changed"
    if is_folder(old) or is_unchanged(note, old):
        return None
    return None if note[5] and note[5] == comparison.host.content(pair.path, old) else "changed"


def stamp(status: os.stat_result) -> list[Any]:
    # Removing one name of a file changes the ctime of its others.
    ctime = status.st_ctime_ns if status.st_nlink == 1 else 0
    return [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, ctime]


def is_unchanged(noted: list[Any], status: os.stat_result) -> bool:
    return noted[:4] == stamp(status)[:4] and noted[4] in (0, status.st_ctime_ns)


def note_of(folder: str, host: Tree, pair: Pair) -> Note:
    """With a digest, `touch` or `git stash` and back is no conflict. Deleted trees are too large to be read."""
    if pair.old is None:
        return None
    content = ""
    with suppress(PermissionError):
        if pair.exclusion is None and pair.new:
            content = originals.keep(folder, host, pair.path, pair.old)
        elif pair.exclusion is None and not pair.shadowed:
            content = host.content(pair.path, pair.old)
    return [*stamp(pair.old), content]


def changed_since(host: Tree, upper: Tree, pair: Pair, since_ns: int) -> bool:
    if pair.old:
        is_mere_parent = is_folder(pair.old) and not pair.clears and not pair.differs
        return pair.old.st_ctime_ns > since_ns and not is_mere_parent
    if pair.new is None or pair.shadowed or pair.exclusion:
        return False
    # Nothing on the host says what a folder used to hold. But the kernel marks what it copied from there.
    if nodes.ORIGIN not in upper.attributes(pair.path):
        return False
    nearest = next(filter(None, map(host.look, (*folders_above(pair.path), ""))))
    return nearest.st_ctime_ns > since_ns


def was_moved_in(host: Tree, folder: str, since_ns: int) -> bool:
    """A move leaves the times of all that a folder holds as they were, and its own time of modification too."""
    own = host.look(folder)
    if not own or own.st_ctime_ns <= since_ns or own.st_ctime_ns == own.st_mtime_ns:
        return False
    parent = host.look(parent_of(folder))
    return bool(parent and parent.st_mtime_ns > since_ns)


def _prune(comparison: Comparison, pair: Pair) -> None:
    """What was only copied up, or has been applied, would otherwise hide the host's later edits."""
    parent, name = comparison.upper.at(pair.path)
    if pair.new and stat.S_ISDIR(pair.new.st_mode):
        aside = f"{comparison.folder}/{os.urandom(8).hex()}.dropped"
        os.rename(name, aside, src_dir_fd=parent)
        os.chmod(aside, 0o700)
        workspace_store.drop(aside)
    else:
        os.unlink(name, dir_fd=parent)
