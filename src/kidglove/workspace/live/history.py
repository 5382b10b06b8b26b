"""Which content the host's own commits hold at a protected path.

Before a sandbox first writes to a repository, its tips are recorded, and only commits behind those count. When the
sandbox ends, what the newer commits brought to protected paths is recorded as tainted, and never counts later. If its
client is killed first, the recorded tips simply stay in force.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from kidglove.workspace import committed, records
from kidglove.workspace.records import REPOSITORIES, TAINTED
from kidglove.workspace.repos import Repository, settings_in, worktree_of

_MADE_INSIDE = "made inside"
_LOG = ("log", "--stdin", "--full-history", "-m", "--root", "--raw", "--no-abbrev", "--no-renames", "--format=", "-z")
_LOG_OPTIONS = ("--no-show-signature", "--no-follow", "--no-ext-diff", "--no-color", "--no-relative", "--diff-merges=m")
_DELETED = "000000"
_TIMEOUT = 20


class History:
    """`is_protected` takes a worktree, and a path relative to it."""

    def __init__(self, known: records.Records, is_protected: Callable[[str, str], bool]) -> None:
        self._records = known
        self._is_protected = is_protected
        self._written: set[str] = set()
        self._versions: dict[tuple[str, str, tuple[str, ...]], set[tuple[str, str]]] = {}

    def note_made(self, git_folder: str) -> None:
        self._records.put(REPOSITORIES, git_folder, _MADE_INSIDE)

    def was_made_inside(self, git_folder: str) -> bool:
        return bool(self._records[REPOSITORIES].get(git_folder) == _MADE_INSIDE)

    def before_write(self, git_folder: str) -> None:
        if git_folder not in self._records[REPOSITORIES]:
            self._records.put(REPOSITORIES, git_folder, _tips(git_folder))
        self._written.add(git_folder)

    def close(self) -> None:
        for git_folder in self._written:
            self._records.catch_up()
            before = self._records[REPOSITORIES].get(git_folder)
            if isinstance(before, list) and self._taint(git_folder, before):
                self._records.put(REPOSITORIES, git_folder, None)

    def holds(self, path: str, mode: str, content: bytes) -> bool:
        repo, name = _place_of(path)
        blobs = [each for each in committed.blob_names(content) if each not in self._records[TAINTED]]
        if repo is None or self.was_made_inside(repo.common) or len(blobs) < len(committed.blob_names(content)):
            return False
        # Most content is in no commit at all, and that takes no walk through the history.
        found = committed.git(repo.common, ["cat-file", "--batch-check"], "\n".join([*blobs, ""]).encode()) or b""
        return b" blob " in found and any((mode, blob) in self._hosts(repo.common, name) for blob in blobs)

    def lacks(self, path: str) -> bool:
        """Whether the commit that is checked out has no such path, and the host's commits account for that."""
        repo, name = _place_of(path)
        if repo is None or f"{repo.common}:{name}" in self._records[TAINTED]:
            return False
        if committed.git(repo.own, ["ls-tree", "HEAD", "--", name]) != b"":
            return False
        tips = self._trusted_tips(repo.common)
        is_hosts = committed.git(repo.own, ["rev-list", "-1", "--stdin", "HEAD"], _lines(tips, "^")) == b""
        return is_hosts or any(mode == _DELETED for mode, _ in self._hosts(repo.common, name))

    def _trusted_tips(self, git_folder: str) -> list[str]:
        recorded = self._records[REPOSITORIES].get(git_folder)
        return _tips(git_folder) if recorded is None else recorded if isinstance(recorded, list) else []

    def _hosts(self, git_folder: str, name: str) -> set[tuple[str, str]]:
        """The modes and blobs that the path has in the host's commits."""
        tips = self._trusted_tips(git_folder)
        key = git_folder, name, tuple(tips)
        if key not in self._versions:
            log = tips and committed.git(git_folder, [*_LOG, *_LOG_OPTIONS, "--", name], _lines(tips), _TIMEOUT)
            self._versions[key] = {(mode, blob) for mode, blob, path in _changes(log or b"") if path == name}
        return self._versions[key]

    def _taint(self, git_folder: str, before: list[str]) -> bool:
        """False if git could not tell."""
        new = sorted(set(_tips(git_folder)) - set(before))
        if not new:
            return True
        log = committed.git(git_folder, [*_LOG, *_LOG_OPTIONS], _lines(new) + _lines(before, "^"), _TIMEOUT)
        named = dict(settings_in(f"{git_folder}/config")).get("core.worktree", "..")
        worktree = os.path.normpath(os.path.join(git_folder, named))
        for mode, blob, name in set(_changes(log or b"")):
            if self._is_protected(worktree, name) and (mode, blob) not in self._hosts(git_folder, name):
                self._records.put(TAINTED, f"{git_folder}:{name}" if mode == _DELETED else blob, True)
        return log is not None


def _place_of(path: str) -> tuple[Repository | None, str]:
    worktree = worktree_of(path)
    return (Repository.at(f"{worktree}/.git"), path[len(worktree) + 1 :]) if worktree else (None, "")


def _tips(git_folder: str) -> list[str]:
    """With every stash, since `refs/stash` leads only to the last."""
    tips = committed.git(git_folder, ["rev-list", "--no-walk", "--all"], timeout=_TIMEOUT) or b""
    if os.path.lexists(f"{git_folder}/logs/refs/stash"):
        tips += committed.git(git_folder, ["rev-list", "--walk-reflogs", "refs/stash"]) or b""
    return sorted(set(tips.decode().split()))


def _lines(tips: list[str], prefix: str = "") -> bytes:
    return "".join(f"{prefix}{tip}\n" for tip in tips).encode()


def _changes(log: bytes) -> Iterator[tuple[str, str, str]]:
    """The new mode, the new blob and the path."""
    fields = iter(os.fsdecode(log).split("\0"))
    for field in fields:
        if field.lstrip("\n").startswith(":"):
            _, mode, _, blob, _ = field.split()
            yield mode, blob, next(fields)
