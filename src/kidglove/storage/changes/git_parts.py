"""Which parts of a repository a change can bring to the host: objects, references and the index. None can run code."""

from __future__ import annotations

import os
import re
import stat

from kidglove.storage.changes.tree import Tree, is_folder
from kidglove.workspace import git_index

OBJECT, STATE, DERIVED = "object", "state", "derived"  # The last is what git makes again, and is dropped.
TIP = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")

_KINDS = (
    (OBJECT, re.compile(r"objects(/[0-9a-f]{2}(/[0-9a-f]{38,62})?|/pack(/pack-[0-9a-f]+\.(pack|idx|rev))?)?")),
    (DERIVED, re.compile(r"objects/(info|pack|tmp_).*|info/refs|gc\.log|COMMIT_EDITMSG|AUTO_MERGE|.*\.lock")),
    (STATE, re.compile(r"(ORIG_|FETCH_)?HEAD|index|packed-refs|(refs|logs)(/.+)?")),
)
_NEEDED = ("HEAD", "refs", "objects")
_REFERENCE = re.compile(rf"({TIP.pattern}|ref: refs/[^\s]+)\n")


def split(path: str) -> tuple[str, str]:
    """The git folder that holds it, if any, and its name in there."""
    top, found, name = f"/{path}".partition("/.git/")
    return (f"{top}/.git"[1:], name) if found else ("", "")


def kind_of(path: str) -> str | None:
    name = split(path)[1]
    return next((kind for kind, pattern in _KINDS if pattern.fullmatch(name)), None)


def is_deliverable(upper: Tree, path: str, old: os.stat_result | None, new: os.stat_result | None) -> bool:
    name = split(path)[1]
    types = {stat.S_IFMT(status.st_mode) for status in (old, new) if status}
    if not kind_of(path) or len(types) > 1 or not types <= {stat.S_IFREG, stat.S_IFDIR}:
        return False
    if new is None:
        return name not in _NEEDED
    is_reference = (name == "HEAD" or name.startswith("refs/")) and kind_of(path) == STATE and not is_folder(new)
    return not is_reference or bool(_REFERENCE.fullmatch(os.fsdecode(upper.read(path, 1000))))


def is_index(path: str) -> bool:
    return split(path)[1] == "index"


def staged(tree: Tree, path: str) -> object:
    return git_index.staged(tree.read(path, git_index.LARGEST))
