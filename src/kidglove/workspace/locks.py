"""Deciding which paths to lock, and setting aside those that a sandbox should not have created."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable

from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within
from kidglove.text import shell_word
from kidglove.workspace import host_files
from kidglove.workspace.file_rules import EXECUTED, GIT, GIT_HEAD, Quarantined, Restriction, Rules
from kidglove.workspace.repos import Repository, is_git_folder

RUNS_ON_HOST = "programs on the host run what it says"
RUNS_IN_GIT = "it can make git run code on the host"
_GRANTED_FOR_READING = "it is granted for reading only"
_HISTORY = Restriction("the git history is read-only", "--git commit")
# An editor may remove a file and then write it anew. Gone for longer, its place counts as free.
_SAVE_GAP = 1.0
_LINK_DEPTH = 2  # as in .claude/hooks/check.sh


class Locks:
    """The kernel does not say who created a file. One that appears while commands run is taken to be theirs."""

    def __init__(self, rules: Rules, is_writable: Callable[[str], bool]) -> None:
        self._rules = rules
        self._is_writable = is_writable
        # The host's own protected paths and repositories, by path and by place, with when each went missing.
        self._hosts: dict[object, float | None] = {}
        self._host_inodes: set[tuple[int, int]] = set()
        self._sandbox_repositories: set[object] = set()
        self._seen: set[object] = set()
        self._sandbox_active = False
        self.reserved: set[str] = set()  # absent, and not to be created
        self.locked: dict[str, Restriction] = {}
        self.repositories: list[Repository] = []  # the host's
        self.new_repositories: list[Repository] = []
        self.quarantined: list[Quarantined] = []

    @property
    def host_paths(self) -> list[str]:
        return sorted(key for key in self._hosts if isinstance(key, str))

    def restore(self, host_paths: list[str], reserved: list[str]) -> None:
        self._hosts = dict.fromkeys(host_paths)
        self._host_inodes = {entry.inode for entry in map(host_files.look, host_paths) if entry}
        self.reserved = set(reserved)

    def choose(self, entries: list[tuple[str, str]], *, sandbox_active: bool) -> None:
        now = time.monotonic()
        self._hosts = {key: gone for key, gone in self._hosts.items() if gone is None or now - gone < _SAVE_GAP}
        self._sandbox_active, self._seen = sandbox_active, set()
        self.locked, self.repositories, self.new_repositories = {}, [], []
        for path, kind in sorted(entries):
            if kind == GIT:
                self._repository(path)
            elif kind == GIT_HEAD:
                self._bare_repository(os.path.dirname(path))
            elif self._lock(path, _restriction(RUNS_ON_HOST, path), by_name=True):
                for each in (path, *host_files.links_in(follow(path)[0], _LINK_DEPTH)):
                    if not is_within(path, follow(each)[0]):
                        self._lock_through_links(each, RUNS_ON_HOST)
        # Last, since nothing beneath a lock is looked into, and links in there may lead out of it.
        for path in self._rules.read_only:
            self._lock_through_links(path, _GRANTED_FOR_READING)
        self._hosts = {
            key: None if key in self._seen else gone or now
            for key, gone in self._hosts.items()
            if key in self._seen or sandbox_active  # What went while no command ran is not the next one's to make.
        }

    def is_hosts_folder(self, path: str) -> bool:
        """The very folder, rather than another moved into its place."""
        entry = host_files.look(path)
        return entry is not None and entry.inode in self._host_inodes

    def lock_above(self, path: str) -> str | None:
        while path and path not in self.locked:
            if path in self._rules.writable:
                return None
            path = path.rpartition("/")[0]
        return path or None

    def _is_hosts(self, path: str, entry: host_files.Entry) -> bool:
        return path in self._hosts or entry.place in self._hosts

    def _accept(self, path: str, entry: host_files.Entry) -> None:
        self._hosts[path] = self._hosts[entry.place] = None
        self._seen |= {path, entry.place}
        self._host_inodes.add(entry.inode)

    def _lock(self, path: str, restriction: Restriction, *, by_name: bool = False) -> bool:
        """`by_name`: any such path is protected, so one that was never seen before is new."""
        if path in self._rules.writable or not self._is_writable(path) or self.lock_above(path):
            return False
        entry = host_files.look(path)
        if entry is None:
            if not by_name:
                self._reserve(path)
            return False
        is_new = by_name or path in self.reserved or self._rules.kind_by_name(*os.path.split(path)) == EXECUTED
        if self._sandbox_active and is_new and not self._is_hosts(path, entry):
            if moved_to := host_files.set_aside(path):
                self.quarantined.append(Quarantined(path, moved_to, restriction))
            return False
        self.reserved.discard(path)
        self._accept(path, entry)
        self.locked[path] = restriction
        return True

    def _reserve(self, path: str) -> None:
        """Along with the missing folders above it, which could otherwise be made as links."""
        while path and host_files.look(path) is None:
            self.reserved.add(path)
            path = path.rpartition("/")[0]

    def _lock_through_links(self, path: str, reason: str) -> None:
        real, links = follow(path)
        for step in (*links, real):
            if step in self.reserved and step != real:
                self._lock(step, _restriction(reason, step))
                return  # A planted link: where it leads is none of our business.
            self._lock(step, _restriction(reason, step))

    def _bare_repository(self, folder: str) -> None:
        """It stays writable, to be pushed to. Only what a sandbox changes in it is vetted."""
        entry = host_files.look(folder)
        if entry and is_git_folder(folder) and (not self._sandbox_active or entry.inode in self._host_inodes):
            self._accept(folder, entry)

    def _repository(self, dot_git: str) -> None:
        entry = host_files.look(dot_git)
        if entry is None:
            return
        is_new = entry.place in self._sandbox_repositories or self._sandbox_active
        if is_new and not self._is_hosts(dot_git, entry):
            # `git init` and `git clone` are ordinary work. What they leave is vetted instead.
            self._sandbox_repositories.add(entry.place)
            self.new_repositories.append(Repository.at(dot_git))
            return
        self._accept(dot_git, entry)
        repo = Repository.at(dot_git, frozenset(self.reserved if self._sandbox_active else ()))
        self.repositories.append(repo)
        if dot_git in self._rules.writable:
            return
        for link in repo.links:
            self._lock(link, _restriction(RUNS_IN_GIT, link))
        if not self._rules.git_commit:
            for folder in (repo.common, repo.own):
                # A stray pointer must not lock the very folder that is being worked in.
                if not is_within(repo.worktree, folder) or os.path.lexists(f"{folder}/objects"):
                    self._lock(folder, _HISTORY)
        for path in (*self._parts_that_run_code(repo), *repo.code_elsewhere(self._rules.hooks_path)):
            if os.path.dirname(path) != f"{repo.common}/hooks" or os.path.dirname(path) not in self._rules.writable:
                self._lock_through_links(path, RUNS_IN_GIT)

    def _parts_that_run_code(self, repo: Repository) -> list[str]:
        own = host_files.look(repo.own)
        if own is None or not stat.S_ISDIR(own.status.st_mode):
            return []
        parts = [f"{repo.common}/{name}" for name in ("config", "config.worktree", "commondir", "modules")]
        for folder in {repo.own, *repo.linked_worktrees()} - {repo.common}:
            entry = host_files.look(folder)
            if entry and (not self._sandbox_active or self._is_hosts(folder, entry)):
                self._accept(folder, entry)
                parts += [f"{folder}/{name}" for name in ("commondir", "gitdir", "config.worktree", "modules")]
        return parts


def _restriction(reason: str, path: str) -> Restriction:
    return Restriction(reason, f"--write {shell_word(path)}")
