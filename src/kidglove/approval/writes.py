"""Whether a redirect's target is a place that the policy lets be written."""

from __future__ import annotations

import os

from kidglove.approval.programs import Reading
from kidglove.approval.shell.words import GAP
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within
from kidglove.policy.places import real_home

_MAX_FOLDERS = 32
_THROWAWAY = "/nonexistent/workspace"  # stands for a workspace that has no place on the host


class Places:
    def __init__(self, reading: Reading, policy: Policy, workspace: str | None, cwd: str | None) -> None:
        self._policy = policy
        self._workspace = os.path.realpath(workspace or _THROWAWAY)
        self._folders = _folders(reading, os.path.join(self._workspace, cwd or ""))

    def writable(self, target: str) -> bool:
        if GAP in target or len(target) > 4096:
            return False
        target = _expanded(target)
        folders = {"/"} if target.startswith("/") else self._folders
        return bool(folders) and all(self._granted(os.path.realpath(os.path.join(f, target))) for f in folders)

    def _granted(self, path: str) -> bool:
        files = self._policy.filesystem
        if is_within(path, self._workspace):
            roots = [] if self._policy.sandbox == "read-only" else [self._workspace]
        else:
            roots = [os.path.realpath("/tmp")]
        roots += map(os.path.realpath, files.write)
        root = max((root for root in roots if is_within(path, root)), key=len, default=None)
        # What a sandbox protects (.git, editor settings, the policy) nearly all starts with a dot.
        if root is None or "/." in path[len(root) :] or path.lower().endswith("/kidglove.toml"):
            return False
        while path:
            if any(pattern.matches(path) for pattern in (*files.hide, *files.protect)):
                return False
            path = path.rpartition("/")[0]
        return True


def _expanded(path: str) -> str:
    return real_home() + path[1:] if path.partition("/")[0] == "~" else path


def _folders(reading: Reading, start: str) -> set[str]:
    """Every folder that the shell could be in. Empty if that cannot be told."""
    folders = {start}
    for call in reading.calls:
        name, *arguments = call.words or [""]
        if name not in ("cd", "pushd", "popd", "source", "."):
            continue
        if name not in ("cd", "pushd") or len(arguments) != 1 or len(folders) > _MAX_FOLDERS:
            return set()
        target = arguments[0]
        # A loop could repeat a step upwards any number of times.
        if GAP in target or target.startswith(("-", "+")) or ".." in target.split("/") or len(target) > 4096:
            return set()
        folders |= {os.path.join(folder, _expanded(target)) for folder in folders}
    return set() if reading.moves else folders
