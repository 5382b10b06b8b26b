"""Whether a file is as it was committed. Then the history shows it anyway, and it is likely a fixture."""

from __future__ import annotations

import os

# Never from PATH, which may lead into the workspace.
_GIT_PROGRAMS = ("/usr/bin/git", "/usr/local/bin/git", "/run/current-system/sw/bin/git")
# `ls-tree` runs no hook or filter. A partial clone would have it fetch, so every transport is forbidden.
_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_BATCH = 200
_PATIENCE = 5


def unchanged(contents: dict[str, bytes]) -> set[str]:
    """The paths whose content is that of HEAD. Any doubt leaves a path out, and so masked."""
    by_repository: dict[str, list[str]] = {}
    for path in contents:
        if worktree := _worktree_of(path):
            by_repository.setdefault(worktree, []).append(path[len(worktree) + 1 :])
    same = set()
    for worktree, names in by_repository.items():
        for first in range(0, len(names), _BATCH):
            for name, digest in _blobs(worktree, names[first : first + _BATCH]).items():
                path = f"{worktree}/{name}"
                if path in contents and _is_blob(contents[path], digest):
                    same.add(path)
    return same


def _worktree_of(path: str) -> str | None:
    while path := path.rpartition("/")[0]:
        if os.path.lexists(f"{path}/.git"):
            return path
    return None


def _blobs(worktree: str, names: list[str]) -> dict[str, str]:
    import subprocess

    git = next((path for path in _GIT_PROGRAMS if os.access(path, os.X_OK)), None)
    if git is None:
        return {}
    argv = [git, "-c", "core.fsmonitor=false", "ls-tree", "-z", "HEAD", "--", *names]
    try:
        listing = subprocess.run(
            argv, cwd=worktree, env=_ENVIRONMENT, input=b"", capture_output=True, timeout=_PATIENCE
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = (row.partition("\t") for row in os.fsdecode(listing).split("\0") if row)
    return {name: about.rpartition(" ")[2] for about, _, name in rows}


def _is_blob(content: bytes, digest: str) -> bool:
    import hashlib

    algorithm = "sha1" if len(digest) == 40 else "sha256"
    # The second form is what `core.autocrlf` stores.
    return any(
        hashlib.new(algorithm, b"blob %d\0%b" % (len(form), form), usedforsecurity=False).hexdigest() == digest
        for form in (content, content.replace(b"\r\n", b"\n"))
    )
