"""Bringing a change's commits and branches to the host's repository."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kidglove.errors import KidgloveError
from kidglove.host import nodes
from kidglove.host.nodes import is_whiteout
from kidglove.storage.changes import flushing
from kidglove.storage.changes.compare import Comparison, Pair, by_repository
from kidglove.storage.changes.git_parts import OBJECT, STATE, TIP
from kidglove.storage.changes.git_refs import GitRefs
from kidglove.text import printable
from kidglove.workspace import committed, records
from kidglove.workspace.live.history import History

_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply", "sequencer")
_TIMEOUT = 600


@contextmanager
def delivering(comparison: Comparison, pairs: list[Pair]) -> Iterator[dict[str, str]]:
    """Around the writing of the references. It gives each repository's new commits, as `git rev-list` takes them.

    Objects are only ever added, so they are no part of what can be undone.
    """
    repositories = [GitRefs(comparison, *each) for each in by_repository(pairs, STATE).items()]
    for each in repositories:
        _require_ready(comparison, each)
    add_objects(comparison, pairs)
    if not repositories:
        yield {}
        return
    history = History(records.Records(), lambda _, name: comparison.filter.is_protected(name))
    ranges = {}
    for each in repositories:
        new = [tip for tip in (*each.written.values(), *each.stashes()) if tip]
        old = [f"^{tip}" for tip in each.hosts.values() if TIP.fullmatch(tip)]
        if new:
            ranges[each.top] = "".join(f"{line}\n" for line in (*new, *old))
            if each.git(["rev-list", "--objects", "--quiet", "--stdin"], ranges[each.top].encode()) is None:
                raise _refusal(each, "git finds the sandbox's commits incomplete")
        history.before_write(f"{comparison.constraints['workspace']}/{each.top}")
    yield ranges
    history.close()  # What the commits hold at protected paths must not pass for the host's own in a later checkout.


def _require_ready(comparison: Comparison, references: GitRefs) -> None:
    top = references.top
    for status in (comparison.upper.look(f"{top}/{name}") for name in _UNFINISHED):
        if status and not is_whiteout(status):
            raise _refusal(references, "the sandbox left a merge or a rebase unfinished", "finish it in another run")
    if any(name.startswith("refs/replace/") for name in references.written):
        raise _refusal(references, "the sandbox has replaced a commit", "run `git replace -d` in another run")
    for name in (name for name in ("index", "HEAD", *references.pairs) if comparison.host.look(f"{top}/{name}.lock")):
        raise _refusal(references, f"git holds {name}.lock", "try again")


def _refusal(references: GitRefs, why: str, fix: str = "discard the change") -> KidgloveError:
    return KidgloveError(printable(f"nothing was applied, since {why} in {references.top}: {fix}, or name other paths"))


def pack(git_folder: str, commits: str, folder: str) -> None:
    """Put those commits in a change's folder of packs, since the host's git prunes them once they are undone."""
    content = committed.git(git_folder, ["pack-objects", "--quiet", "--revs", "--stdout"], commits.encode(), _TIMEOUT)
    if content and int.from_bytes(content[8:12]):
        with open(path := f"{folder}/pack-{content[-20:].hex()}.pack", "wb") as file:
            file.write(content)
        committed.git(git_folder, ["index-pack", path], timeout=_TIMEOUT)


def add_objects(comparison: Comparison, pairs: list[Pair]) -> None:
    objects = [pair for each in by_repository(pairs, OBJECT).values() for pair in each]
    host, upper = comparison.host, comparison.upper
    for pair in sorted(objects, key=lambda pair: pair.path.endswith(".idx")):  # Git takes a pack once it has that.
        if host.look(pair.path) is not None:
            continue
        state, (parent, name) = pair.outcome(), host.at(pair.path)
        if state.is_folder:
            os.mkdir(name, dir_fd=parent)
            nodes.give(state.owner, name, parent)
        else:
            with upper.open(pair.path) as source:
                nodes.make(parent, draft := f"tmp_obj_{os.urandom(6).hex()}", state, source.fileno())
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    flushing.flush(host, (pair.path for pair in objects))
