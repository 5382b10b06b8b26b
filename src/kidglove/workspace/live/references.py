"""What matters in a live folder only because something else leads to it: a link, a second name, a git setting."""

from __future__ import annotations

import os
import stat
import time

from kidglove.core.linux.stamps import change_stamps, settled_stamp
from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within
from kidglove.workspace import host_files, repos, secrets
from kidglove.workspace.file_rules import (
    EXECUTED,
    GIT,
    GIT_HEAD,
    HIDDEN,
    RUNS_IN_GIT,
    RUNS_ON_HOST,
    SOCKET,
    SUSPECT,
    UNLISTABLE,
    Restriction,
    hidden_by,
)
from kidglove.workspace.index import Index
from kidglove.workspace.locks import LINK_DEPTH
from kidglove.workspace.masks import GIT_CONFIG

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.workspace.filesystem_view import FilesystemView
    from kidglove.workspace.watch import Watch

# A short run is over before watching a tree would pay.
_LOOKS_BEFORE_WATCHING = 3
_WATCHED_AT_ONCE = 10_000


class References:
    def __init__(self, view: FilesystemView) -> None:
        self._view = view
        self._indexes: list[Index] = []
        self._watch: Watch | None = None
        self._looks = 0
        self._sources: list[bytes] = []  # what the rest was worked out from
        self._stamps: list[int | None] = []
        self.changes = 0
        self.refreshed = 0.0
        self._forget()

    def _forget(self) -> None:
        self.protected: dict[str, str] = {}  # in folded case, each with its reason
        self.hidden: dict[str, Restriction] = {}
        self.aliases: dict[
            str, dict[str, str]
        ] = {}  # a file: the other paths that may make it a secret, and their kinds
        self.links: dict[str, str] = {}  # on the way from such a path, and where each leads in the end
        self.hard_links: dict[tuple[int, int], list[tuple[str, str]]] = {}  # an inode: its paths, and their kinds
        self.git_folders: set[str] = set()  # but for those of bare repositories
        self.suspects: list[str] = []
        self.sockets: list[str] = []
        self.closed: list[str] = []  # what is hidden by its name, or could not be searched

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        while self._indexes:
            self._indexes.pop().close()

    def refresh(self) -> None:
        self.refreshed = time.monotonic()
        if self._look() | (change_stamps(-1, self._sources) != self._stamps):
            self._work_out()

    def _look(self) -> bool:
        view = self._view
        self._looks += 1
        if self._looks == 1:
            for root in view.scanned:
                self._indexes.append(Index(root, view.rules, frozenset(view.scanned) - {root}))
                self._indexes[-1].load()
            return True
        if self._watch and self._watch.is_complete:
            return self._watch.catch_up(every_entry=False)
        before = [dict(index.entries()) for index in self._indexes]
        if self._looks == _LOOKS_BEFORE_WATCHING:
            from kidglove.workspace.watch import Watch

            self._watch = Watch(self._indexes, view.rules)
        elif self._watch and self._watch.is_growing:
            self._watch.extend(most=_WATCHED_AT_ONCE)
        for index in self._indexes:
            index.refresh()
        return before != [dict(index.entries()) for index in self._indexes]

    def _work_out(self) -> None:
        view = self._view
        entries = [entry for index in self._indexes for entry in index.entries()]
        entries += [(f"{view.enclosing}/.git", GIT)] * bool(view.enclosing)
        self._forget()
        self._sources, self._stamps = [], []
        self.changes += 1
        for path, kind in entries:
            self.closed += [path.rstrip("/")] * (kind in (HIDDEN, UNLISTABLE))
            if kind == GIT:
                self._repository(path)
            elif kind == GIT_HEAD and repos.is_git_folder(folder := os.path.dirname(path)):
                self._code_of(repos.Repository.at(folder))
            elif kind == SOCKET:
                self.sockets.append(path)
            elif kind == HIDDEN and (real := self._note(path, kind)) != path:
                self.hidden[real] = hidden_by(view.rules.hides(path))
            elif kind == EXECUTED:
                self._protected_name(path)
            if kind == SUSPECT or (kind == EXECUTED and secrets.is_suspect(*path.split("/")[-2:])):
                self.suspects.append(path)
                self.note_secret(path, SUSPECT)

    def note_secret(self, path: str, kind: str) -> None:
        real = self._note(path, kind)
        if real != path or kind != SUSPECT:
            self.changes += real not in self.aliases
            self.aliases.setdefault(real, {})[path] = kind
            self.links |= dict.fromkeys(follow(path)[1] if real != path else (), real)

    def _note(self, path: str, kind: str) -> str:
        """Returns where it leads."""
        self._sources.append(os.fsencode(path))
        try:
            status = os.lstat(path)
        except OSError:
            self._stamps.append(None)
            return path
        self._stamps.append(settled_stamp(status))
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            self.hard_links.setdefault((status.st_dev, status.st_ino), []).append((path, kind))
        if not stat.S_ISLNK(status.st_mode):
            return path
        real = follow(path)[0]
        return real if os.path.islink(real) else self._note(real, kind)

    def _protected_name(self, path: str) -> None:
        real = self._note(path, EXECUTED)
        for name in host_files.names_in(real):
            self._note(f"{real}/{name}", EXECUTED)
        for each in (*[path] * (real != path), *host_files.links_in(real, LINK_DEPTH)):
            if not is_within(path, follow(each)[0]) and "/.claude/worktrees/" not in each[len(path) - 8 :]:
                self._protect(each, RUNS_ON_HOST)

    def _protect(self, path: str, reason: str) -> None:
        real, links = follow(path)
        self._note(real, EXECUTED)
        self.protected |= {step.casefold(): reason for step in (*links, real)}

    def _repository(self, dot_git: str) -> None:
        repo = repos.Repository.at(dot_git)
        if not os.path.isdir(dot_git):
            self._note(dot_git, EXECUTED)
        # A stray pointer must not lock the very folder that is being worked in.
        self.git_folders |= {each for each in (repo.own, repo.common) if repos.is_git_folder(each)} - {repo.worktree}
        self.protected |= {link.casefold(): RUNS_IN_GIT for link in repo.links if os.path.islink(link)}
        self._code_of(repo)

    def _code_of(self, repo: repos.Repository) -> None:
        for config in repo.configs():
            self.note_secret(config, GIT_CONFIG)
        hooks = f"{repo.common}/hooks"
        self._note(hooks, EXECUTED)
        for path in repo.code_elsewhere(self._view.rules.hooks_path):
            if is_within(self._note(path, EXECUTED), hooks) and not os.path.islink(hooks):
                continue
            self._protect(path, RUNS_IN_GIT)
