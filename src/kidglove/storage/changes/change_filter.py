"""Which paths of a change must not reach the host."""

from __future__ import annotations

import os
import stat
from typing import Any

from kidglove.policy.patterns import Pattern
from kidglove.record import Record
from kidglove.storage.changes import git_parts
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, join
from kidglove.workspace import secrets
from kidglove.workspace.file_rules import EXECUTED, GIT, HIDDEN, SUSPECT, Rules

LONGEST_PATH = 3500  # as far as a workspace is searched for secrets
_RUN_BY_GIT = ("hooks", "config", "config.worktree", "commondir", "modules", "worktrees")
_BESIDE_HEAD = ("objects", "commondir")
_GITS = "git's own files are never applied, except commits and branches made with --git commit"
_IN_BARE_REPOSITORY = "it can make git run code in a bare repository"


class Exclusion(Record):
    path: str  # the topmost path that the reason applies to
    reason: str
    is_final: bool = True  # otherwise a grant lifts it from a path beneath


class FolderContext(Record):
    """What a folder passes on to the paths in it."""

    exclusion: Exclusion | None = None
    is_searched: bool = True
    is_bare: bool = False
    is_armed: bool = False  # The host has hooks or a config here, which a new HEAD would bring to life.


class ChangeFilter:
    def __init__(self, constraints: dict[str, Any], host: Tree, upper: Tree) -> None:
        self._workspace: str = constraints["workspace"].rstrip("/")
        self._host, self._upper = host, upper
        self._granted = frozenset(constraints["granted"])
        self._has_commits = constraints.get("commits", False)
        self._masked_or_locked = frozenset(constraints["covered"])
        self._rules = Rules(
            protected_names=frozenset(constraints["protected_names"]),
            protect=tuple(Pattern(*pair) for pair in constraints["protect"]),
            hide=tuple(Pattern(*pair) for pair in constraints["hide"]),
        )
        named = (*self._masked_or_locked, *(pattern.base() for pattern in self._rules.protect))
        self._above_named = {folder for path in named for folder in folders_above(path)}

    def enter(
        self, path: str, above: FolderContext, exclusion: Exclusion | None, names: list[str], *, on_host: bool
    ) -> FolderContext:
        """`names` are those that the change has in this folder."""
        is_searched = above.is_searched and not (path and self._rules.skips(*self._split(path)))
        lowered = {name.lower() for name in names}
        if lowered.isdisjoint(("head", *_BESIDE_HEAD, *_RUN_BY_GIT)):
            return FolderContext(exclusion, is_searched)

        def host_has(*wanted: str) -> bool:
            return on_host and any(self._host.look(join(path, name)) for name in wanted)

        had_head, had_objects = host_has("HEAD"), host_has(*_BESIDE_HEAD)
        is_bare = (had_head or "head" in lowered) and (had_objects or not lowered.isdisjoint(_BESIDE_HEAD))
        return FolderContext(
            exclusion, is_searched, is_bare, is_bare and not (had_head and had_objects) and host_has(*_RUN_BY_GIT)
        )

    def judge(
        self, path: str, context: FolderContext, old: os.stat_result | None, new: os.stat_result | None
    ) -> Exclusion | None:
        top = git_parts.split(path)[0]
        if top and self._has_commits and context.exclusion in (None, Exclusion(top, _GITS)):
            is_plain = len(os.fsencode(path)) <= LONGEST_PATH and git_parts.is_deliverable(self._upper, path, old, new)
            return None if is_plain else Exclusion(top, _GITS)
        if context.exclusion and context.exclusion.is_final:
            return context.exclusion
        folder, name = self._split(path)
        whole, kind = f"{folder}/{name}", self._rules.kind_by_name(folder, name)
        if reason := self._never(path, kind, context, old, new):
            return Exclusion(path, reason)
        if whole in self._granted:
            return None
        if context.exclusion:
            return context.exclusion
        if kind == EXECUTED and context.is_searched:
            return Exclusion(path, "it is protected", is_final=False)
        if whole in self._masked_or_locked:
            return Exclusion(path, "it is masked or locked", is_final=False)
        if whole in self._above_named and new and stat.S_ISLNK(new.st_mode):
            return Exclusion(path, "a protected path would lie behind this link")
        for tree, status in ((self._host, old), (self._upper, new)):
            if context.is_searched and status and (what := self._secret(tree, path, kind, status)):
                return Exclusion(path, f"it is {what}")
        return None

    def is_protected(self, path: str) -> bool:
        return any(
            self._rules.kind_by_name(*self._split(each)) == EXECUTED
            or f"{self._workspace}/{each}" in self._masked_or_locked
            for each in (path, *folders_above(path))
        )

    def _never(
        self,
        path: str,
        kind: str | None,
        context: FolderContext,
        old: os.stat_result | None,
        new: os.stat_result | None,
    ) -> str | None:
        """What no grant lifts."""
        name = os.path.basename(path).lower()
        if kind == HIDDEN:
            return "the policy hides it"
        if kind == GIT:
            return _GITS
        if (context.is_bare and name in _RUN_BY_GIT) or (context.is_armed and name in ("head", *_BESIDE_HEAD)):
            return _IN_BARE_REPOSITORY
        if len(os.fsencode(path)) > LONGEST_PATH:
            return f"its path is longer than {LONGEST_PATH:,} bytes"
        modes = [status.st_mode for status in (old, new) if status]
        if any(stat.S_ISSOCK(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode) for mode in modes):
            return "it is a socket or a device"
        if old and is_folder(old) and old.st_dev != self._host.status.st_dev:
            return "another filesystem is mounted there"  # An overlay shows what lies under the mount instead.
        return None

    def _secret(self, tree: Tree, path: str, kind: str | None, status: os.stat_result) -> str | None:
        folder, name = self._split(path)
        if not stat.S_ISREG(status.st_mode) or not (kind == SUSPECT or secrets.is_worth_a_look(name)):
            return None
        content = tree.read(path, secrets.MAX_BYTES + 1)
        if kind != SUSPECT:
            return "a private key" if secrets.holds_private_key(content) else None
        disguise = secrets.disguise(os.path.basename(folder), name, content)
        return disguise.what if disguise else None

    def _split(self, path: str) -> tuple[str, str]:
        return os.path.split(f"{self._workspace}/{path}")
