"""Keeping the host's git from committing the old content of a file whose new content is withheld.

After a pull inside, the index lists the new content while the host's working tree has the old, or none. So that
entry is marked. If the host has a file there, the entry gets that file's times and size, and git takes it for unchanged
until the person edits it. If not, it is set to "assume unchanged". Git inside is served the index without the marks.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterable

from kidglove.workspace import committed, git_index, host_files, repos, withheld
from kidglove.workspace.git_index import GitIndex
from kidglove.workspace.records import MARKS, Records

_CLOCK_TICK = 0.02  # File times lag the clock.


def read_index(path: str) -> GitIndex | None:
    content = host_files.read_whole(path, git_index.LARGEST)
    settings = dict(repos.settings_in(f"{repos.Repository.at(os.path.dirname(path)).common}/config"))
    try:
        return GitIndex(content or b"", "sha256" if settings.get("extensions.objectformat") == "sha256" else "sha1")
    except ValueError:
        return None


def mark(known: Records, draft: str, paths: Iterable[str]) -> bool:
    """`draft` is about to become its git folder's index, and `paths` are withheld. False if it must wait."""
    git_folder = os.path.dirname(draft)
    marked = known[MARKS].get(git_folder, {"entries": {}})["entries"]
    places = {path: worktree for path in paths if (worktree := repos.worktree_of(path))}
    ours = {each for each in set(places.values()) if repos.Repository.at(f"{each}/.git").own == git_folder}
    new, old = (read_index(each) if ours else None for each in (draft, f"{git_folder}/index"))
    entries, statuses = {}, {}
    for path, worktree in places.items():
        name = path[len(worktree) + 1 :]
        blob = new.blob(name) if new and worktree in ours else None
        # An entry that no sandbox has changed stays as it is, or git would overlook an edit that the person has made.
        if new and blob and (name in marked or not old or blob != old.blob(name)) and not _has(path, blob):
            entries[name] = [blob, new.status(name).hex()]
            entry = host_files.look(path)
            if entry is None or _git_mode(entry.status.st_mode) != new.mode(name):
                statuses[name] = git_index.assumed_unchanged(new.status(name))
            elif 0 < int(entry.status.st_mtime) + 1 + _CLOCK_TICK - time.time() < 2:
                return False  # Git reads a file that is as new as the index, whatever its entry says.
            else:
                statuses[name] = git_index.status_of(entry.status, new.mode(name))
    known.put(
        MARKS, git_folder, {"worktree": os.path.relpath(min(ours), git_folder), "entries": entries} if entries else None
    )
    if new and entries:
        host_files.overwrite(draft, new.with_statuses(statuses))
    return True


def without_marks(known: Records, index: str) -> bytes | None:
    marks = known[MARKS].get(os.path.dirname(index))
    return _unmarked(index, marks["entries"]) if marks else None


def release(known: Records, is_withheld: Callable[[str], bool], is_ours: Callable[[str], bool]) -> None:
    """Take off the marks that are no longer needed. An index that git is busy with is left for the next time."""
    for git_folder, marks in list(known[MARKS].items()):
        if not is_ours(git_folder):
            continue
        worktree, index = os.path.normpath(f"{git_folder}/{marks['worktree']}"), f"{git_folder}/index"
        kept = {name: entry for name, entry in marks["entries"].items() if is_withheld(f"{worktree}/{name}")}
        if kept == marks["entries"] or (os.path.isdir(git_folder) and not host_files.create(f"{index}.lock")):
            continue
        try:
            if content := _unmarked(index, {name: each for name, each in marks["entries"].items() if name not in kept}):
                host_files.replace(index, content, keeps_times=True)
            known.put(MARKS, git_folder, marks | {"entries": kept} if kept else None)
        finally:
            host_files.remove(f"{index}.lock")


def _unmarked(index: str, entries: dict[str, list[str]]) -> bytes | None:
    """An entry that the host's git has since replaced is no longer ours."""
    parsed = read_index(index)
    if parsed is None:
        return None
    return parsed.with_statuses(
        {name: bytes.fromhex(was) for name, (blob, was) in entries.items() if parsed.blob(name) == blob}
    )


def _git_mode(mode: int) -> int:
    return stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644) if stat.S_ISREG(mode) else stat.S_IFMT(mode)


def _has(path: str, blob: str) -> bool:
    try:
        content = withheld.content_at(path)
    except OSError:
        return False
    return content is not None and blob in committed.blob_names(content.data)
