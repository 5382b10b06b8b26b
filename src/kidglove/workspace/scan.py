"""From the state of the shared folders to the protective mounts that they need."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence

from kidglove.core.plan import LOCK, MASK, PIN, UNLOCK, ProtectiveMount
from kidglove.errors import PolicyError
from kidglove.host import system
from kidglove.host.shares import Share, share_holding
from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within
from kidglove.text import shell_word
from kidglove.workspace import host_files, repos, secrets
from kidglove.workspace.file_rules import (
    EXECUTED,
    GIT,
    GIT_HEAD,
    HIDDEN,
    SOCKET,
    SUSPECT,
    UNLISTABLE,
    Quarantined,
    Restriction,
    Rules,
)
from kidglove.workspace.index import Index
from kidglove.workspace.locks import Locks
from kidglove.workspace.masks import GIT_CONFIG, Masks

_CLOCK_TICK_NS = 20_000_000  # file times lag the clock by up to this
_LOCKABLE = (GIT, GIT_HEAD, EXECUTED)


class Scan:
    """Only the `scanned` folders are searched. Elsewhere the `fixed` entries, (path, kind), are all there is."""

    def __init__(
        self, rules: Rules, shares: Sequence[Share], scanned: Sequence[str], fixed: Sequence[tuple[str, str]]
    ) -> None:
        self.rules = rules
        self.shares = shares
        self.fixed = fixed
        self.indexes: list[Index] = []
        self.locks = Locks(rules, self.is_writable)
        self.masks = Masks(rules, self._is_shown)
        self.masked: dict[str, Restriction] = {}
        self.pinned: dict[str, Restriction] = {}
        self.protective_mounts: tuple[ProtectiveMount, ...] = ()
        self.started_ns = time.time_ns() - _CLOCK_TICK_NS
        self._bare_repositories: list[str] = []
        try:
            for root in scanned:
                self.indexes.append(Index(root, rules, frozenset(scanned) - {root}))
                self.indexes[-1].load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.indexes:
            self.indexes.pop().close()

    def is_writable(self, path: str) -> bool:
        share = share_holding(path, self.shares)
        return share is not None and share.writable

    def take(self, *, sandbox_active: bool) -> None:
        entries = [*self.fixed, *(entry for index in self.indexes for entry in index.entries())]
        self._bare_repositories = [os.path.dirname(path) for path, kind in entries if kind == GIT_HEAD]
        self.locks.choose([entry for entry in entries if entry[1] in _LOCKABLE], sandbox_active=sandbox_active)

        candidates = [entry for entry in entries if entry[1] in (SUSPECT, SOCKET, UNLISTABLE, EXECUTED)]
        candidates = [(path, kind) for path, kind in candidates if kind != EXECUTED or _is_suspect(path)]
        candidates += [(config, GIT_CONFIG) for repo in self.locks.repositories for config in repo.configs()]
        candidates = [(path, kind) for path, kind in candidates if self.views(follow(path)[0])]
        self.masked = self.masks.choose(candidates, sandbox_active=sandbox_active)
        for path, kind in entries:
            if kind == HIDDEN and host_files.look(path):
                why = Restriction(f"the policy hides {self.rules.hides(path)}", "remove it from `hide`")
                self.masked |= dict.fromkeys((path, follow(path)[0]), why)
        # The next run must find each secret again: not in a folder renamed to `node_modules`, nor without its link.
        for link, path in self.masks.links.items():
            if self.is_writable(link):
                self.locks.locked.setdefault(link, self.masked[path])

        anchors = self.masked | self.locks.locked | dict.fromkeys(self.locks.reserved, _RESERVED)
        anchors |= {index.root: _GRANTED for index in self.indexes}
        self.pinned = {folder: why for path, why in anchors.items() for folder in self._movable_parents(path)}
        self.protective_mounts = tuple(self._protective_mounts())

    def refuse_futile_grants(self) -> None:
        """A lock can be lifted only from a path that exists, and a new protected folder would be moved aside."""
        for path in sorted(self.rules.writable):
            if folder := self._obstacle_to_creating(path):
                raise PolicyError(
                    f"--write {shell_word(path)}: it does not exist, and its folder is protected. Create it first,"
                    f" or use --write {shell_word(folder)}"
                )

    def _obstacle_to_creating(self, path: str) -> str | None:
        folder, obstacle = path, None
        while not os.path.lexists(folder):
            if folder not in self.rules.writable and self.rules.kind_by_name(*os.path.split(folder)) == EXECUTED:
                obstacle = folder
            folder = os.path.dirname(folder)
        return folder if folder != path and self.locks.lock_above(folder) else obstacle

    def vet_new_repositories(self) -> list[Quarantined]:
        if not (self._bare_repositories or self.locks.new_repositories):
            return []
        from kidglove.workspace import vetting

        bare = [repos.Repository.at(folder) for folder in self._bare_repositories if repos.is_git_folder(folder)]
        folders = {folder for repo in (*self.locks.new_repositories, *bare) for folder in (repo.own, repo.common)}
        # Age excuses nothing in a new repository: an earlier run may have left its parts lying ready.
        since = {folder: self.started_ns if self.locks.is_hosts_folder(folder) else 0 for folder in folders}
        return vetting.vet(since, self._is_sandboxes_to_write)

    def read_only_lfs_repositories(self) -> list[str]:
        stores = {repo.own: f"{repo.common}/lfs" for repo in self.locks.repositories}
        fixed = (own for own, store in stores.items() if self.locks.lock_above(store) or not self.is_writable(store))
        return [own for own in fixed if os.path.isdir(stores[own])]

    def take_quarantined(self) -> list[Quarantined]:
        found, self.locks.quarantined = self.locks.quarantined, []
        return found

    def views(self, path: str) -> list[str]:
        """The paths under which a sandbox sees this host path."""
        inside = {s.path + path[len(s.source) :] for s in self.shares if is_within(path, s.source)}
        return sorted(inside) or [path] * system.is_system(path)

    def _is_shown(self, path: str) -> bool:
        return share_holding(path, self.shares) is not None and not self.rules.hides(path)

    def _is_sandboxes_to_write(self, path: str) -> bool:
        granted = {path, os.path.dirname(path)} & self.rules.writable - {share.source for share in self.shares}
        return self.is_writable(path) and not self.locks.lock_above(path) and not granted

    def _movable_parents(self, path: str) -> Iterator[str]:
        roots = {share.source for share in self.shares}
        for folder in _parents(path):
            if folder not in roots and folder not in self.locks.reserved and self.is_writable(folder):
                yield folder

    def _protective_mounts(self) -> Iterator[ProtectiveMount]:
        hidden = {path for path, why in self.masked.items() if why.content is None}
        reopened = [path for path in self.rules.writable if self.locks.lock_above(os.path.dirname(path))]
        for kind, paths in (
            (PIN, self.pinned),
            (LOCK, self.locks.locked),
            (UNLOCK, reopened),
            (MASK, self.masked),
        ):
            for path in paths:
                if hidden.isdisjoint(_parents(path)):
                    content = self.masked[path].content if kind == MASK else None
                    yield from (ProtectiveMount(kind, view, content) for view in self.views(path))


_RESERVED = Restriction("a protected path would lie within it", "rename it outside the sandbox")
_GRANTED = Restriction("a granted folder lies within it", "rename it outside the sandbox")


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _is_suspect(path: str) -> bool:
    return secrets.is_suspect(*path.split("/")[-2:])
