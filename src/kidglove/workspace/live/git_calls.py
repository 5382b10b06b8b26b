"""Calls in git folders, and git's own calls in the working tree."""

from __future__ import annotations

import errno
import os

from kidglove.core import supervisor as calls
from kidglove.core.linux.stamps import birth
from kidglove.core.supervisor import Call
from kidglove.policy.paths import parents_of
from kidglove.workspace import git_rules, host_files, repos
from kidglove.workspace.file_rules import HISTORY, Restriction, write_protected
from kidglove.workspace.live.folders import READING, LiveFolders, Refusal, is_a_lookup, is_git
from kidglove.workspace.live.roles import Role
from kidglove.workspace.records import MARKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_OVERWRITING = frozenset(("checkout", "switch", "merge", "pull", "rebase", "cherry-pick", "revert", "am"))


class GitCalls:
    def __init__(self, live: LiveFolders) -> None:
        self._live = live
        self.made_repositories: set[str] = set()  # by this sandbox, which may do with them as it likes
        self._failed_gits: set[object] = set()

    def note_failure(self, call: Call) -> None:
        """Git goes on after a file that it could not write, and would then record a tree that is not there."""
        if call.kind not in READING and not self._live.roles.of(call.path).git_folder:
            self._failed_gits |= {self._git_at_work(call, self._index_lock(call.path))} - {None}

    def _git_at_work(self, call: Call, index_lock: str) -> object:
        """Its thread or, where that is not known, its lock."""
        if self._live.sees_callers:
            return call.thread if is_git(call) else None
        entry = host_files.look(index_lock) if index_lock else None
        return entry and (entry.inode, birth(index_lock))

    def is_staging(self, call: Call, role: Role) -> bool:
        """Whether git reads this in order to commit it."""
        if (
            not self._live.rules.git_commit
            or role.git_folder
            or self._live.references.aliases.get(call.path, {}).get(call.path)
        ):
            return False
        if self._live.sees_callers:
            return is_git(call) and repos.GIT_READERS.isdisjoint(call.words)
        return not is_a_lookup(call) and os.path.lexists(self._index_lock(call.path))

    @staticmethod
    def _index_lock(path: str) -> str:
        worktree = repos.worktree_of(path)
        return f"{repos.Repository.at(f'{worktree}/.git').own}/index.lock" if worktree else ""

    def needs_shadow(self, call: Call, path: str, role: Role) -> bool:
        """A checkout replaces a tracked file that is masked. The sandbox sees that, and the host keeps its own."""
        by_git = is_git(call) if self._live.sees_callers else os.path.lexists(self._index_lock(path))
        return (
            by_git and self._live.rules.git_commit and self._live.masks.at(path, is_skipped=role.is_skipped).is_tracked
        )

    def for_git(self, call: Call) -> bytes | None:
        """Its index as a sandbox left it, and a list of ignored files that takes in the masked ones."""
        path = call.path
        if path.endswith("/index") and self._live.records[MARKS]:
            from kidglove.workspace import marks

            return marks.without_marks(self._live.records, path)
        if not (path.endswith("/info/exclude") and self._live.rules.git_commit):
            return None
        if not _OVERWRITING.isdisjoint(call.words):  # They must stop at a file in their way, as they do outside.
            return None
        lines = []
        for each in {*self._live.references.suspects, *self._live.references.aliases}:
            worktree = repos.worktree_of(each)
            if not worktree or "\n" in each or self._live.roles.of(each).git_folder:
                continue
            is_here = repos.Repository.at(f"{worktree}/.git").common == path.removesuffix("/info/exclude")
            if is_here and self._live.masks.at(each).mask:
                lines.append("".join(f"\\{char}" if char in "*?[\\ " else char for char in each[len(worktree) :]))
        return (host_files.read(path) or b"") + os.fsencode("\n".join(["", *sorted(lines), ""])) if lines else None

    def is_hosts_repository(self, git_folder: str) -> bool:
        """One among installed packages is nobody's work."""
        if (
            git_folder in self.made_repositories
            or git_folder in self._live.rules.writable
            or not os.path.lexists(git_folder)
        ):
            return False
        return not self._live.roles.of(os.path.dirname(git_folder) + "/-").is_skipped

    def require_git_allows(self, call: Call, path: str, role: Role, *, is_removed: bool) -> None:
        git_folder = role.git_folder
        if role.part == git_rules.POINTER and self.is_hosts_repository(path):
            may_be_git = is_git(call) or not (
                self._live.sees_callers or os.path.dirname(path) == self._live.view.workspace
            )
            if is_removed and not (self._live.rules.git_commit and may_be_git):
                raise repository_kept(path)
            if not self._live.rules.git_commit:
                raise Refusal(errno.EROFS, path, HISTORY)
        elif role.part == git_rules.POINTER:
            self.made_repositories.add(path)
        if git_folder is None:
            return
        if self.is_hosts_repository(git_folder):
            is_folder = call.kind == calls.REMOVE_FOLDER
            if is_folder and host_files.names_in(path):
                raise Refusal(errno.ENOTEMPTY)
            if is_removed and not is_git(call) and not path.endswith(".lock"):
                is_routine = path != git_folder and git_rules.is_housekeeping(git_folder, path, is_folder=is_folder)
                if not (self._live.rules.git_commit and is_routine):
                    raise repository_kept(git_folder)
            if not self._live.rules.git_commit:
                is_there = call.kind == calls.MAKE_FOLDER and call.status is not None
                raise Refusal(errno.EEXIST) if is_there else Refusal(errno.EROFS, path, HISTORY)
        names = path[len(git_folder) + 1 :].split("/")
        is_content = names[0] == "objects" or (len(names) == 1 and names[0].startswith("index"))
        if not is_content:  # It may be a ref, here or in a submodule.
            inner = (each for each in parents_of(path) if each.startswith(f"{git_folder}/modules/"))
            for each in (git_folder, *filter(repos.is_git_folder, inner)):
                self._live.history.before_write(each)
            self._live.masks.forget_heads()

    def require_harmless_git_folder(self, path: str) -> None:
        """If a new entry would make its folder a git folder."""
        folder, name = os.path.split(path)
        if name.casefold() not in map(str.casefold, git_rules.SIGNS) or git_rules.is_git_folder(folder):
            return
        if git_rules.is_git_folder(folder, lambda each: each.casefold() == path.casefold() or os.path.lexists(each)):
            self._require_disarmed(folder, folder)
            if not os.path.lexists(f"{folder}/commondir") and name != "commondir":
                self._live.history.note_made(folder)

    def _require_disarmed(self, folder: str, at: str) -> None:
        if armed := git_rules.armed_part(folder, at, self._live.roles.may_lead_to):
            reason = f"that would make it a repository, in which {armed[len(folder) + 1 :]} could run code on the host"
            raise Refusal(errno.EPERM, at, Restriction(reason, "make the repository with `git init` or `git clone`"))

    def note_repository(self, git_folder: str) -> None:
        self.made_repositories.add(git_folder)
        self._live.history.note_made(git_folder)

    def before_new_index(self, call: Call) -> bool:
        """False if the call must wait."""
        if (git := self._git_at_work(call, call.path)) in self._failed_gits:
            self._failed_gits.remove(git)
            raise Refusal(errno.EROFS)
        paths = [path for path in self._live.withholding.paths() if self._live.withholding.is_withheld(path)]
        if paths or self._live.records[MARKS]:
            from kidglove.workspace import marks

            return marks.mark(self._live.records, call.path, paths)
        return True

    def require_movable_repository(self, call: Call, old: str, new: str, exists: Callable[[str], bool]) -> list[str]:
        """Returns its new path if it is a repository that is the sandbox's."""
        was_git, becomes_git = git_rules.is_git_folder(old), git_rules.is_git_folder(new, exists)
        is_hosts = old.casefold().endswith("/.git") and self.is_hosts_repository(old)
        if is_hosts and not (self._live.rules.git_commit and is_git(call) and old == call.path):
            raise repository_kept(old)
        if becomes_git and not was_git:
            self._require_disarmed(old, new)
            self._live.history.note_made(old)
        return [new] * (becomes_git and not is_hosts)


def repository_kept(dot_git: str) -> Refusal:
    return Refusal(errno.EROFS, dot_git, write_protected("a repository cannot be removed or renamed", dot_git))
