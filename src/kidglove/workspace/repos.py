"""How a git repository is laid out, and which of its parts make git run code."""

from __future__ import annotations

import os
import stat

from kidglove.host import gitconfig, system
from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within, real_home
from kidglove.record import Record
from kidglove.workspace import host_files

CONFIG_FILES = ("config", "config.worktree")
# These commands only try to refresh the index, and do as well without.
GIT_READERS = frozenset(("status", "diff", "describe", "blame", "ls-files", "log", "show", "grep"))
_MOST_INCLUDES = 100
_MOST_MODULE_FOLDERS = 10_000


class Repository(Record):
    worktree: str
    own: str  # this worktree's git folder
    common: str  # the one shared by all worktrees
    links: tuple[str, ...]  # symbolic links on the way to those

    @classmethod
    def at(cls, dot_git: str) -> Repository:
        own, links = follow(dot_git)
        if (pointer := _first_line(own)).startswith("gitdir: "):
            links.append(own)
            own, more = follow(os.path.join(os.path.dirname(dot_git), pointer.removeprefix("gitdir: ")))
            links += more
        common, more = follow(os.path.join(own, _first_line(f"{own}/commondir")))
        return cls(os.path.dirname(dot_git), own, common, (*links, *more))

    def configs(self) -> list[str]:
        """Every config file that may be there, those of submodules included."""
        folders = dict.fromkeys((self.common, self.own, *module_folders(self.common), *self.linked_worktrees()))
        return [*(f"{folder}/{name}" for folder in folders for name in CONFIG_FILES), *self._references()[0]]

    def linked_worktrees(self) -> list[str]:
        return [f"{self.common}/worktrees/{name}" for name in host_files.names_in(f"{self.common}/worktrees")]

    def code_elsewhere(self, global_hooks_path: str | None) -> list[str]:
        """What the config and the hooks refer to: included files, a hooks folder, the targets of linked hooks."""
        included, hooks = self._references()
        hooks.append(f"{self.common}/hooks")
        if global_hooks_path:
            hooks.append(gitconfig.expand(global_hooks_path, self.worktree))
        real_folders = [follow(folder)[0] for folder in hooks]
        scripts = [f"{folder}/{name}" for folder in real_folders for name in host_files.names_in(folder)]
        scripts = [script for script in scripts if not script.endswith(".sample")]
        # Hooks that lie in the worktree's root are locked one by one, or nothing would be left to work on.
        folders = [path for path, real in zip(hooks, real_folders, strict=True) if real != self.worktree]
        if self.worktree in real_folders:
            scripts = [script for script in scripts if os.path.isfile(script) and os.access(script, os.X_OK)]
        return [*included, *folders, *scripts]

    def _references(self) -> tuple[list[str], list[str]]:
        """The files that the config includes, and the hooks folders that it names."""
        included: list[str] = []
        hooks = []
        pending = [f"{self.common}/config", f"{self.own}/config.worktree"]
        while pending and len(included) < _MOST_INCLUDES:
            config = pending.pop()
            for key, value in settings_in(follow(config)[0]):
                if key == "core.hookspath" and value:
                    hooks.append(gitconfig.expand(value, self.worktree))
                elif gitconfig.is_include(key):
                    included.append(gitconfig.expand(value, os.path.dirname(config)))
                    pending.append(included[-1])
        return included, hooks


def worktree_of(path: str) -> str | None:
    while path := path.rpartition("/")[0]:
        if os.path.lexists(f"{path}/.git"):
            return path
    return None


def enclosing_worktree(workspace: str) -> str | None:
    """The repository of which the workspace is a subfolder, if that is a project of the same owner's."""
    root = None if os.path.lexists(f"{workspace}/.git") else worktree_of(workspace)
    if root is None or not is_git_folder(Repository.at(f"{root}/.git").own) or "/.git/" in f"{workspace}/":
        return None
    # A home may be a repository of settings, and is never what should be handed over.
    is_too_wide = is_within(os.path.realpath(real_home()), root) or root in ("/tmp", "/var/tmp")
    if is_too_wide or system.holds_system_folder(root) or system.is_special(root):
        return None
    return root if os.stat(root).st_uid == os.stat(workspace).st_uid == os.lstat(f"{root}/.git").st_uid else None


def outside_git_folder(workspace: str) -> str | None:
    """The git folder of a linked worktree or submodule, if that folder names this workspace in return.

    The pointer alone proves nothing: an earlier sandbox may have written it.
    """
    if not os.path.isfile(f"{workspace}/.git"):
        return None
    repo = Repository.at(f"{workspace}/.git")
    if is_within(repo.own, workspace) or is_within(repo.common, workspace):
        return None
    if repo.common == repo.own:
        named = dict(settings_in(f"{repo.own}/config")).get("core.worktree")
        confirmed = bool(named) and follow(os.path.join(repo.own, named or ""))[0] == workspace
    else:
        named = _first_line(f"{repo.own}/gitdir")
        confirmed = follow(os.path.join(repo.own, named))[0] == f"{workspace}/.git"
        confirmed &= os.path.dirname(repo.own) == f"{repo.common}/worktrees"
    return repo.common if confirmed else None


def module_folders(git_folder: str) -> list[str]:
    """The git folders of submodules, at any depth. A submodule's name may contain slashes."""
    found, pending = [], [f"{git_folder}/modules"]
    for _ in range(_MOST_MODULE_FOLDERS):
        if not pending:
            break
        folder = pending.pop()
        names = host_files.names_in(folder)
        if "HEAD" in names:
            found.append(folder)
            pending.append(f"{folder}/modules")
        else:
            pending += [f"{folder}/{name}" for name in names]
    return found


def is_git_folder(folder: str) -> bool:
    head = host_files.look(f"{folder}/HEAD")
    has_objects = any(os.path.lexists(f"{folder}/{name}") for name in ("objects", "commondir"))
    return head is not None and not stat.S_ISDIR(head.status.st_mode) and has_objects


def settings_in(config: str) -> list[tuple[str, str]]:
    try:
        return gitconfig.parse(host_files.read(config) or b"")
    except ValueError:
        return []  # git refuses to run with it, too


def _first_line(path: str) -> str:
    return os.fsdecode((host_files.read(path) or b"")[:4096].partition(b"\0")[0].rstrip(b"\r\n"))
