"""How an upper layer differs from the workspace. Only what the layer names or covers is visited."""

from __future__ import annotations

import os
import stat
import time

from kidglove.host.nodes import ANYONE, State, is_whiteout
from kidglove.storage import workspace_store
from kidglove.storage.changes import git_parts, host_rights
from kidglove.storage.changes.change_filter import ChangeFilter, Exclusion, FolderContext
from kidglove.storage.changes.tree import Tree, folders_above, is_folder, join

SET_ID = stat.S_ISUID | stat.S_ISGID
EARLY = "early.json"  # the notes that were taken during the latest run


class Pair:
    """One path: `old` on the host, and `new` as the sandbox left it. None stands for absent."""

    def __init__(self, path: str, old: os.stat_result | None, own: os.stat_result | None, shadowed: bool) -> None:
        self.path = path
        self.old = old
        self.new = None if own is None or is_whiteout(own) else own
        self.shadowed = shadowed  # A folder above it was deleted or replaced.
        self.clears = False  # It is a folder on the host, and none of what that holds shows through.
        self.same_content = False
        self.differs = True
        self.mode = 0  # what applying would give it
        self.loses_set_id = False
        self.exclusion: Exclusion | None = None

    def outcome(self, target: str = "") -> State:
        """What applying makes of it. What is there already keeps its owner, and only root can give a new path away."""
        if self.new is None:
            return State()
        is_edit = self.old and stat.S_IFMT(self.old.st_mode) == stat.S_IFMT(self.mode)
        owner = self.old[4:6] if self.old and is_edit else self.new[4:6] if os.geteuid() == 0 else ANYONE
        # An edit is dated now, or `make` would take what the host built since the run for up to date.
        modified = time.time_ns() if is_edit and not self.same_content else self.new.st_mtime_ns or 1
        user, group = ANYONE if host_rights.are_borrowed() else owner
        return State(self.mode, self.new.st_size, modified, 0, user, group, target)


class Comparison:
    """`pairs` has each folder before what it holds."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.constraints = workspace_store.load(f"{folder}/change.json")
        is_noted = os.path.exists(f"{folder}/baseline.json")
        self.baseline = workspace_store.load(f"{folder}/baseline.json") if is_noted else {"paths": {}, "cleared": []}
        is_early = os.path.exists(f"{folder}/{EARLY}")
        self.early = workspace_store.load(f"{folder}/{EARLY}")["paths"] if is_early else {}
        self.pairs: list[Pair] = []

    def __enter__(self) -> Comparison:
        self.host = Tree(self.constraints["workspace"])
        try:
            self.upper = Tree(f"{self.folder}/upper")
        except BaseException:
            self.host.__exit__()
            raise
        try:
            self.filter = ChangeFilter(self.constraints, self.host, self.upper)
            self._walk()
        except BaseException:
            self.__exit__()
            raise
        self._keep_folders_of_excluded()
        self._keep_names_together()
        return self

    def __exit__(self, *_: object) -> None:
        self.host.__exit__()
        self.upper.__exit__()

    @property
    def changes(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.differs]

    def _walk(self) -> None:
        top = Pair("", self.host.status, self.upper.status, shadowed=False)
        waiting = self._children(top, FolderContext())
        while waiting:
            path, parent, context = waiting.pop()
            old = self.host.look(path) if is_folder(parent.old) else None
            own = self.upper.look(path) if is_folder(parent.new) else None
            pair = Pair(path, old, own, parent.clears or parent.shadowed)
            self.pairs.append(pair)
            try:
                pair.exclusion = self.filter.judge(path, context, pair.old, pair.new)
                self._measure(pair, parent)
                if pair.exclusion is None and pair.differs and git_parts.split(path)[0]:
                    pair.differs = self._matters_to_git(pair)
                waiting += self._children(pair, context)
            except PermissionError:
                if old is None or old.st_uid == os.geteuid():
                    raise
                pair.exclusion, pair.differs = Exclusion(path, "it belongs to another user, and cannot be read"), True

    def _children(self, pair: Pair, above: FolderContext) -> list[tuple[str, Pair, FolderContext]]:
        path = pair.path
        if pair.exclusion and pair.exclusion.is_final and (pair.differs or pair.clears):
            pair.differs = True
            return []
        names = self.upper.names(path) if is_folder(pair.new) else []
        if pair.clears:
            names = list({*names, *self.host.names(path)})
        if not names:
            return []
        context = self.filter.enter(path, above, pair.exclusion, names, on_host=is_folder(pair.old))
        return [(join(path, name), pair, context) for name in sorted(names, reverse=True)]

    def _measure(self, pair: Pair, parent: Pair) -> None:
        path, old, new = pair.path, pair.old, pair.new
        pair.clears = is_folder(old) and (pair.shadowed or not is_folder(new) or self.upper.is_opaque(path))
        if new is None:
            pair.differs = old is not None
            return
        if old and stat.S_IFMT(old.st_mode) == stat.S_IFMT(new.st_mode):
            pair.same_content = is_folder(new) or (
                old.st_size == new.st_size and self.host.content(path, old) == self.upper.content(path, new)
            )
        # The host's own set-id bits may stay, but never on what the sandbox wrote.
        added = new.st_mode & SET_ID & ~(old.st_mode if old and pair.same_content else 0)
        inherited = parent.new.st_mode & stat.S_ISGID if parent.new and is_folder(new) else 0
        pair.mode, pair.loses_set_id = new.st_mode & ~added, bool(added & ~inherited)
        if old and pair.same_content:
            note = self.baseline["paths"].get(path)
            # A folder is copied up with whatever is written in it. Its mode may then change on the host.
            is_untouched = is_folder(new) and isinstance(note, list) and note[0] == new.st_mode
            pair.differs = (old.st_mode != pair.mode or pair.loses_set_id) and not is_untouched

    def _matters_to_git(self, pair: Pair) -> bool:
        """The host's objects are never changed or removed, whatever a `git gc` inside did."""
        kind = git_parts.kind_of(pair.path)
        if kind != git_parts.STATE:
            return kind == git_parts.OBJECT and pair.old is None
        if git_parts.is_index(pair.path) and pair.old and pair.new and not is_folder(pair.new):
            return git_parts.staged(self.host, pair.path) != git_parts.staged(self.upper, pair.path)
        return True

    def _keep_names_together(self) -> None:
        """A file that has gained a name is a change under its old ones too."""
        groups: dict[int, list[Pair]] = {}
        for pair in self.pairs:
            is_linked = pair.new and stat.S_ISREG(pair.new.st_mode) and pair.new.st_nlink > 1
            if pair.new and is_linked and pair.exclusion is None and not git_parts.split(pair.path)[0]:
                groups.setdefault(pair.new.st_ino, []).append(pair)
        for group in groups.values():
            if len({pair.old and pair.old.st_ino for pair in group}) > 1:
                for pair in group:
                    pair.differs = True

    def _keep_folders_of_excluded(self) -> None:
        by_path = {pair.path: pair for pair in self.pairs}
        for pair in self.pairs:
            if pair.exclusion and pair.old and pair.shadowed:
                for above in map(by_path.__getitem__, folders_above(pair.path)):
                    if above.exclusion is None and not is_folder(above.new):
                        above.exclusion = Exclusion(above.path, "it holds something that is left out")
        # A grant lifts an exclusion from one path, which is of no use while its folder cannot be made.
        for pair in self.pairs:
            parent = by_path.get(os.path.dirname(pair.path))
            if parent and parent.exclusion and not is_folder(parent.old):
                pair.exclusion = pair.exclusion or parent.exclusion


def by_repository(pairs: list[Pair], kind: str) -> dict[str, list[Pair]]:
    """Those that are parts of that kind, and are not left out."""
    found: dict[str, list[Pair]] = {}
    for pair in pairs:
        if pair.exclusion is None and (top := git_parts.split(pair.path)[0]) and git_parts.kind_of(pair.path) == kind:
            found.setdefault(top, []).append(pair)
    return found


def left_out(changes: list[Pair]) -> list[str]:
    """Each line is a path and a reason."""
    lines = []
    for pair in changes:
        if pair.exclusion:
            lines.append(f"{_shortened(pair.exclusion.path)}: {pair.exclusion.reason}")
        elif pair.loses_set_id:
            lines.append(f"{_shortened(pair.path)}: its setuid or setgid bit")
    return list(dict.fromkeys(lines))


def _shortened(path: str) -> str:
    return path if len(path) <= 300 else f"{path[:200]}…{path[-50:]}"
