"""Deciding which paths to lock with a mount."""

from __future__ import annotations

import os
from collections.abc import Callable

from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within
from kidglove.workspace import host_files
from kidglove.workspace.file_rules import (
    GIT,
    GRANTED_FOR_READING,
    HISTORY,
    RUNS_IN_GIT,
    RUNS_ON_HOST,
    Restriction,
    Rules,
    write_protected,
)
from kidglove.workspace.repos import Repository

LINK_DEPTH = 2  # as in .claude/hooks/check.sh


class Locks:
    def __init__(self, rules: Rules, is_writable: Callable[[str], bool]) -> None:
        self._rules = rules
        self._is_writable = is_writable
        self.locked: dict[str, Restriction] = {}
        self.absent: dict[str, Restriction] = {}  # They would be locked if they were there.
        self.repositories: list[Repository] = []

    def choose(self, entries: list[tuple[str, str]]) -> None:
        self.locked, self.absent, self.repositories = {}, {}, []
        for path, kind in sorted(entries):
            if kind == GIT:
                self._repository(path)
            elif self._lock(path, write_protected(RUNS_ON_HOST, path)):
                for each in (path, *host_files.links_in(follow(path)[0], LINK_DEPTH)):
                    if not is_within(path, follow(each)[0]):
                        self._lock_through_links(each, RUNS_ON_HOST)
        # Last, since nothing beneath a lock is looked into, and links in there may lead out of it.
        for path in self._rules.read_only:
            self._lock_through_links(path, GRANTED_FOR_READING)

    def lock_above(self, path: str) -> str | None:
        while path and path not in self.locked:
            if path in self._rules.writable:
                return None
            path = path.rpartition("/")[0]
        return path or None

    def _lock(self, path: str, restriction: Restriction) -> bool:
        if path in self._rules.writable or not self._is_writable(path) or self.lock_above(path):
            return False
        is_there = host_files.look(path) is not None
        (self.locked if is_there else self.absent)[path] = restriction
        return is_there

    def _lock_through_links(self, path: str, reason: str) -> None:
        real, links = follow(path)
        for step in (*links, real):
            self._lock(step, write_protected(reason, step))

    def _repository(self, dot_git: str) -> None:
        if host_files.look(dot_git) is None:
            return
        repo = Repository.at(dot_git)
        self.repositories.append(repo)
        if dot_git in self._rules.writable:
            return
        for link in repo.links:
            self._lock(link, write_protected(RUNS_IN_GIT, link))
        if not self._rules.git_commit:
            for folder in (repo.common, repo.own):
                # A stray pointer must not lock the very folder that is being worked in.
                if not is_within(repo.worktree, folder) or os.path.lexists(f"{folder}/objects"):
                    self._lock(folder, HISTORY)
        for path in (*_parts_that_run_code(repo), *repo.code_elsewhere(self._rules.hooks_path)):
            if os.path.dirname(path) != f"{repo.common}/hooks" or os.path.dirname(path) not in self._rules.writable:
                self._lock_through_links(path, RUNS_IN_GIT)


def _parts_that_run_code(repo: Repository) -> list[str]:
    if not os.path.isdir(repo.own):
        return []
    parts = [f"{repo.common}/{name}" for name in ("config", "config.worktree", "commondir", "modules")]
    for folder in {repo.own, *repo.linked_worktrees()} - {repo.common}:
        parts += [f"{folder}/{name}" for name in ("commondir", "gitdir", "config.worktree", "modules")]
    return parts
