"""Which paths of a change must not reach the host."""

from __future__ import annotations

import os
import stat

from kidglove.policy.patterns import Pattern
from kidglove.record import Record
from kidglove.storage.changes.tree import folders_above, is_folder, join
from kidglove.workspace import secrets
from kidglove.workspace.rules import EXECUTED, GIT, HIDDEN, SUSPECT, Rules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.storage.changes.tree import Tree

LONGEST_PATH = 3500  # as far as a workspace is searched for secrets
_RUN_BY_GIT = ("hooks", "config", "config.worktree", "commondir", "modules", "worktrees")
_BESIDE_HEAD = ("objects", "commondir")
_IN_BARE_REPOSITORY = "it can make git run code in a bare repository"


class Bar(Record):
    path: str  # the topmost path that the reason applies to
    reason: str
    is_final: bool = True  # otherwise a grant lifts it from a path beneath


class Place(Record):
    """What a folder passes on to the paths in it."""

    bar: Bar | None = None
    is_searched: bool = True
    is_bare: bool = False
    is_armed: bool = False  # The host has hooks or a config here, which a new HEAD would bring to life.


class Screen:
    def __init__(self, terms: dict[str, Any], host: Tree, upper: Tree) -> None:
        self._workspace: str = terms["workspace"].rstrip("/")
        self._host, self._upper = host, upper
        self._granted = frozenset(terms["granted"])
        self._covered = frozenset(terms["covered"])
        self._rules = Rules(
            protected_names=frozenset(terms["protected_names"]),
            protect=tuple(Pattern(*pair) for pair in terms["protect"]),
            hide=tuple(Pattern(*pair) for pair in terms["hide"]),
        )
        named = (*self._covered, *(pattern.base() for pattern in self._rules.protect))
        self._above_named = {folder for path in named for folder in folders_above(path)}

    def enter(self, path: str, above: Place, bar: Bar | None, names: list[str], *, on_host: bool) -> Place:
        """`names` are those that the change has in this folder."""
        is_searched = above.is_searched and not (path and self._rules.skips(*self._split(path)))
        lowered = {name.lower() for name in names}
        if lowered.isdisjoint(("head", *_BESIDE_HEAD, *_RUN_BY_GIT)):
            return Place(bar, is_searched)

        def host_has(*wanted: str) -> bool:
            return on_host and any(self._host.look(join(path, name)) for name in wanted)

        had_head, had_objects = host_has("HEAD"), host_has(*_BESIDE_HEAD)
        is_bare = (had_head or "head" in lowered) and (had_objects or not lowered.isdisjoint(_BESIDE_HEAD))
        return Place(bar, is_searched, is_bare, is_bare and not (had_head and had_objects) and host_has(*_RUN_BY_GIT))

    def judge(self, path: str, place: Place, old: os.stat_result | None, new: os.stat_result | None) -> Bar | None:
        if place.bar and place.bar.is_final:
            return place.bar
        folder, name = self._split(path)
        whole, kind = f"{folder}/{name}", self._rules.kind_by_name(folder, name)
        if reason := self._never(path, kind, place, old, new):
            return Bar(path, reason)
        if whole in self._granted:
            return None
        if place.bar:
            return place.bar
        if kind == EXECUTED and place.is_searched:
            return Bar(path, "it is protected", is_final=False)
        if whole in self._covered:
            return Bar(path, "it is masked or locked", is_final=False)
        if whole in self._above_named and new and stat.S_ISLNK(new.st_mode):
            return Bar(path, "a protected path would lie behind this link")
        for tree, status in ((self._host, old), (self._upper, new)):
            if place.is_searched and status and (what := self._secret(tree, path, kind, status)):
                return Bar(path, f"it is {what}")
        return None

    def _never(
        self, path: str, kind: str | None, place: Place, old: os.stat_result | None, new: os.stat_result | None
    ) -> str | None:
        """What no grant lifts."""
        name = os.path.basename(path).lower()
        if kind == HIDDEN:
            return "the policy hides it"
        if kind == GIT:
            return "git's own files are never applied"
        if (place.is_bare and name in _RUN_BY_GIT) or (place.is_armed and name in ("head", *_BESIDE_HEAD)):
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
