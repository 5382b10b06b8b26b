"""Files as they were committed, which the history shows anyway."""

from __future__ import annotations

import hashlib
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator

from kidglove.workspace import secrets
from kidglove.workspace.repos import Repository

# Never from PATH, which may lead into the workspace.
_GIT_PROGRAMS = ("/usr/bin/git", "/usr/local/bin/git", "/run/current-system/sw/bin/git")
# `ls-tree` and `cat-file` run no hook or filter. A partial clone would have them fetch, so no transport is allowed.
_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_BATCH = 200
_TIMEOUT = 5


def unchanged(contents: dict[str, bytes]) -> set[str]:
    """The paths whose content is that of HEAD, and so likely fixtures. Any doubt leaves a path out, and so masked."""
    return {
        path for _, blobs in _in_head(contents) for path, digest in blobs.items() if _is_blob(contents[path], digest)
    }


def versions(paths: Iterable[str], is_shown: Callable[[str], bool]) -> dict[str, bytes]:
    """What HEAD holds for these paths, where the sandbox could read that for itself."""
    found = {}
    for worktree, blobs in _in_head(paths):
        store = f"{Repository.at(f'{worktree}/.git').common}/objects"
        if blobs and is_shown(store) and _is_self_contained(store):
            asked = "".join(f"{digest}\n" for digest in blobs.values()).encode()
            rest = _git(worktree, ["cat-file", "--batch"], asked, GIT_OBJECT_DIRECTORY=store)
            for path, digest in blobs.items():
                header, _, rest = rest.partition(b"\n")
                if (size := header.rpartition(b" ")[2]).isdigit():
                    content, rest = rest[: int(size)], rest[int(size) + 1 :]
                    if _is_blob(content, digest):
                        found[path] = content
    return found


def _is_self_contained(store: str) -> bool:
    """An earlier sandbox may have pointed it at another repository's objects, to have those read out to it."""
    if os.path.islink(store) or os.path.lexists(f"{store}/info/alternates"):
        return False
    unlistable: list[OSError] = []
    tree = os.walk(store, onerror=unlistable.append)
    has_link = any(os.path.islink(f"{folder}/{name}") for folder, inner, names in tree for name in inner + names)
    return not has_link and not unlistable


def _in_head(paths: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """In batches: a worktree, and the digest in its HEAD of each path that is a small, plain file there."""
    by_repository: dict[str, list[str]] = {}
    for path in paths:
        if worktree := _worktree_of(path):
            by_repository.setdefault(worktree, []).append(path[len(worktree) + 1 :])
    for worktree, names in by_repository.items():
        for first in range(0, len(names), _BATCH):
            batch, blobs = names[first : first + _BATCH], {}
            for row in os.fsdecode(_git(worktree, ["ls-tree", "-lz", "HEAD", "--", *batch])).split("\0")[:-1]:
                about, _, name = row.partition("\t")
                mode, _, digest, size = about.split()
                if name in batch and mode.startswith("100") and size.isdigit() and int(size) <= secrets.MAX_BYTES:
                    blobs[f"{worktree}/{name}"] = digest
            yield worktree, blobs


def _worktree_of(path: str) -> str | None:
    while path := path.rpartition("/")[0]:
        if os.path.lexists(f"{path}/.git"):
            return path
    return None


def _git(worktree: str, arguments: list[str], given: bytes = b"", **variables: str) -> bytes:
    git = next((path for path in _GIT_PROGRAMS if os.access(path, os.X_OK)), None)
    if git is None:
        return b""
    argv = [git, "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(
            argv, cwd=worktree, env=_ENVIRONMENT | variables, input=given, capture_output=True, timeout=_TIMEOUT
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _is_blob(content: bytes, digest: str) -> bool:
    algorithm = "sha1" if len(digest) == 40 else "sha256"
    # The second form is what `core.autocrlf` stores.
    return any(
        hashlib.new(algorithm, b"blob %d\0%b" % (len(form), form), usedforsecurity=False).hexdigest() == digest
        for form in (content, content.replace(b"\r\n", b"\n"))
    )
