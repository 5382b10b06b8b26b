"""Making what was applied pending again, before an undo takes it from the host."""

from __future__ import annotations

import json
import os
import stat
from itertools import takewhile

from kidglove.host import nodes
from kidglove.host.nodes import State
from kidglove.storage.changes import baseline, commits, flushing, host_rights
from kidglove.storage.changes.compare import Comparison
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, parent_of
from kidglove.storage.planning import Plan, Version
from kidglove.storage.restoring import content_of
from kidglove.storage.workspace_store import WorkspaceStore
from kidglove.workspace import host_files


def prepare(store: WorkspaceStore, id: str, *, is_redo: bool) -> set[str]:
    """Take the person's edits into what is still pending. Returns the paths at which they conflict with it."""
    baseline.settle(store.change(id))
    with Comparison(store.change(id)) as comparison:
        if is_redo:  # The host's git may have pruned them.
            commits.add_objects(comparison, comparison.changes)
        return {f"{store.workspace}/{pair.path}" for pair in comparison.changes if baseline.conflict(comparison, pair)}


def reopen(store: WorkspaceStore, plan: Plan, id: str, about: str, versions: dict[str, Version]) -> None:
    """`about` is from the step's journal, and `versions` are by the host's paths. What a later run wrote stays."""
    folder, known = store.change(id), json.loads(about)
    if not os.path.exists(f"{folder}/change.json"):
        store.create(id, known["constraints"])
    os.utime(f"{folder}/change.json")  # It is the latest again.
    with Tree(folder) as change:
        layer = _Layer(change, folder, store.workspace, plan, versions)
        for path in sorted(versions):
            layer.copy_up(path[len(store.workspace) + 1 :])
        for top, new in known["commits"].items():
            packs = f"{top}/objects/pack"
            if plan.states[f"{store.workspace}/{packs}"].is_folder:
                layer.copy_up(packs)
            if is_folder(change.look(f"upper/{packs}")):
                commits.pack(f"{store.workspace}/{top}", new, f"{folder}/upper/{packs}")
    flushing.flush_all(folder)
    flushing.flush_names(store.changes)


class _Layer:
    def __init__(self, change: Tree, folder: str, workspace: str, plan: Plan, versions: dict[str, Version]) -> None:
        self._change, self._folder, self._workspace = change, folder, workspace
        self._plan, self._versions = plan, versions
        self._shows_host = {"": True}
        self._first_names: dict[int, str] = {}

    def copy_up(self, path: str) -> None:
        """With the folders above it, as an overlay does."""
        if self._is_open(parent_of(path)):
            absent = takewhile(lambda each: self._change.look(f"upper/{each}") is None, (path, *folders_above(path)))
            for each in reversed(list(absent)):
                self._copy_one(each)

    def _is_open(self, folder: str) -> bool:
        """Whether a sandbox sees the host's files in this folder. If not, reverting them changes nothing for it."""
        known = self._shows_host
        for path in () if folder in known else reversed((folder, *folders_above(folder))):
            if path not in known:
                status = self._change.look(f"upper/{path}")
                is_open = status is None or (is_folder(status) and not self._change.is_opaque(f"upper/{path}"))
                known[path] = is_open and known[parent_of(path)]
        return known[folder]

    def _copy_one(self, path: str) -> None:
        on_host, draft = f"{self._workspace}/{path}", f"{self._folder}/draft"
        version = self._versions.get(on_host) or self._plan.present(on_host)
        found = version.state
        state = State(found.mode or stat.S_IFCHR, found.size, found.modified, text=found.text)  # or else a whiteout
        state.user, state.group = found.owner if os.geteuid() == 0 and not host_rights.are_borrowed() else nodes.ANYONE
        host_files.remove(draft, is_folder=State.of(draft).is_folder)
        first = self._first_names.setdefault(found.inode, path) if version.source == on_host else path
        if first != path:
            os.link(f"{self._folder}/upper/{first}", draft, follow_symlinks=False)
        else:
            with content_of(version) as content:
                nodes.make(self._change.at("draft")[0], "draft", state, content)
        if state.is_folder:
            nodes.describe(draft, state.owner, state.mode, {})
        parent, name = self._change.at(f"upper/{path}")
        os.rename(draft, name, dst_dir_fd=parent)
