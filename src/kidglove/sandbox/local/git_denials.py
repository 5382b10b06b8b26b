"""The refusals that concern a whole repository, rather than one path in it."""

from __future__ import annotations

import os

from kidglove.host import system
from kidglove.policy.paths import is_within
from kidglove.policy.places import real_home
from kidglove.sandbox.local.symptoms import BUSY
from kidglove.sandbox.results import Denial
from kidglove.text import shell_word
from kidglove.workspace.repos import Repository, is_git_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.sandbox.local.symptoms import Symptom


def repository_above(workspace: str) -> Denial | None:
    """For git's "not a git repository", when the workspace is only a part of one."""
    root = workspace
    while root and not is_git_folder(Repository.at(f"{root}/.git").own):
        root = root.rpartition("/")[0]
    # A home may be a repository of settings, and is never what should be handed over.
    if root in ("", workspace) or is_within(os.path.realpath(real_home()), root) or system.holds_system_folder(root):
        return None
    return Denial("read", f"{root}/.git", "the repository's root is outside the workspace", f"-C {shell_word(root)}")


def merge_removals(found: list[tuple[Symptom, Denial]], repositories: Sequence[Repository]) -> list[Denial]:
    """Removing or moving a repository fails on many paths, and only a grant of its `.git` lifts them all."""
    merged = []
    for dot_git in (f"{repo.worktree}/.git" for repo in repositories) if found else ():
        if _is_taken_away(dot_git, found):
            reason = "a repository cannot be removed or renamed"
            merged.append(Denial("write", dot_git, reason, f"--write {shell_word(dot_git)}"))
    gone = [denial.target for denial in merged]
    return merged + [denial for _, denial in found if not any(_overlap(denial, dot_git) for dot_git in gone)]


def _overlap(denial: Denial, dot_git: str) -> bool:
    return denial.kind == "write" and (is_within(denial.target, dot_git) or is_within(dot_git, denial.target))


def _is_taken_away(dot_git: str, found: list[tuple[Symptom, Denial]]) -> bool:
    if any(symptom.kind == BUSY and is_within(dot_git, denial.target) for symptom, denial in found):
        return True
    removed = [denial.target for symptom, denial in found if symptom.removing and is_within(denial.target, dot_git)]
    parts = {path[len(dot_git) + 1 :].partition("/")[0] for path in removed if not path.endswith(".lock")}
    # One hook is not the repository. The objects alone may fill all the output that is read.
    return len(parts) > 1 or bool(parts & {"", "objects"})
