"""A change's git references, beside the host's. They are compared by value, since git moves them between files."""

from __future__ import annotations

import os
import stat

from kidglove.host import nodes
from kidglove.storage import workspace_store
from kidglove.storage.changes import flushing, git_parts, originals
from kidglove.storage.changes.compare import Comparison, Pair, by_repository
from kidglove.storage.changes.git_parts import STATE, TIP
from kidglove.storage.changes.tree import Tree, folders_above, is_folder
from kidglove.workspace import committed, git_index

_LARGEST_LIST = 64 << 20  # of packed references, or of stashes
_TIMEOUT = 60
_UNKNOWN = "unknown"
_STASH = "refs/stash"


def of_change(comparison: Comparison) -> list[GitRefs]:
    return [GitRefs(comparison, *each) for each in by_repository(comparison.changes, STATE).items()]


class GitRefs:
    """Of the repository in `top`. `base` is what the host had when the sandbox wrote, and `written` what it wrote."""

    def __init__(self, comparison: Comparison, top: str, pairs: list[Pair]) -> None:
        self._comparison, self.top = comparison, top
        self.pairs = {pair.path[len(top) + 1 :]: pair for pair in pairs}
        listed = os.fsdecode(self.git(["for-each-ref", "--format=%(refname) %(objectname) %(worktreepath)"]) or b"")
        rows = [line.split(" ", 2) for line in listed.split("\n") if line.count(" ") > 1]
        self._checked_out = {name for name, _, worktree in rows if worktree}
        self.hosts = {name: tip for name, tip, _ in rows}
        head = self._text(comparison.host, "HEAD").strip()
        self._checked_out.add(branch := head.removeprefix("ref: "))
        self.hosts["HEAD"] = f"{head} {self.hosts.get(branch, '')}"
        self.base: dict[str, str] = dict(comparison.baseline.get("references", {}).get(top, self.hosts))
        self.written = self._read()  # None for one that is deleted

    def git(self, arguments: list[str], given: bytes = b"") -> bytes | None:
        return committed.git(f"{self._comparison.constraints['workspace']}/{self.top}", arguments, given, _TIMEOUT)

    def _text(self, tree: Tree, name: str) -> str:
        status = tree.look(f"{self.top}/{name}")
        is_file = status and stat.S_ISREG(status.st_mode)
        return os.fsdecode(tree.read(f"{self.top}/{name}", _LARGEST_LIST)) if is_file else ""

    def _read(self) -> dict[str, str | None]:
        host, upper = self._comparison.host, self._comparison.upper
        found: dict[str, str | None] = {}
        if "packed-refs" in self.pairs:
            lines = (line.partition(" ") for line in self._text(upper, "packed-refs").split("\n"))
            packed = {name: tip for tip, _, name in lines if TIP.fullmatch(tip) and name.startswith("refs/")}
            names = packed.keys() | self.base.keys() - {"HEAD"}
            found = {name: packed.get(name) for name in names if name in self.pairs or not self._text(host, name)}
        for name, pair in self.pairs.items():
            if (name == "HEAD" or name.startswith("refs/")) and not is_folder(pair.new or pair.old):
                if TIP.fullmatch(tip := self._text(upper, name).strip()):
                    found[name] = tip
                elif pair.new is None:
                    found.setdefault(name, None)
        return {name: tip for name, tip in sorted(found.items()) if tip != self.base.get(name)}

    def stashes(self) -> list[str]:
        own, hosts = (
            [line.split(" ")[1] for line in self._text(tree, f"logs/{_STASH}").split("\n") if " " in line]
            for tree in (self._comparison.upper, self._comparison.host)
        )
        return [tip for tip in own if TIP.fullmatch(tip) and tip not in hosts]

    def note(self, conflicts: set[str]) -> None:
        """`conflicts` are the names of its files that the host has changed."""
        comparison = self._comparison
        noted = comparison.baseline.setdefault("references", {})
        if self.top not in noted:  # What the host changed during the run cannot be known any more.
            packed = comparison.host.look(f"{self.top}/packed-refs")
            is_repacked = packed and packed.st_ctime_ns > comparison.constraints["since_ns"]
            doubtful = {name for name in self.written if is_repacked and name in self.hosts} | conflicts
            doubtful |= {name.removeprefix("logs/") for name in conflicts}
            self.base |= dict.fromkeys(doubtful & {*self.written, "HEAD"}, _UNKNOWN)
        elif "packed-refs" not in self.pairs:
            held = {*self.written, *["HEAD"] * self._moves_head}
            self.base = {name: tip for name, tip in self.hosts.items() if name not in held} | {
                name: tip for name, tip in self.base.items() if name in held
            }
        noted[self.top] = self.base

    @property
    def _moves_head(self) -> bool:
        return not self.pairs.keys().isdisjoint(("HEAD", "logs/HEAD", "index"))

    def has_diverged(self, conflicts: set[str]) -> bool:
        names = {*self.base, *self.hosts} if "packed-refs" in self.pairs else {*self.written}
        if any(self.hosts.get(name) != self.base.get(name) for name in (*names, *["HEAD"] * self._moves_head)):
            return True
        return bool(conflicts & {"packed-refs", f"logs/{_STASH}"}) or ("index" in conflicts and self._has_staged())

    def _has_staged(self) -> bool:
        """Whether the host's index, which git rewrites even when it only looks, holds anything new."""
        comparison, path = self._comparison, f"{self.top}/index"
        note = comparison.baseline["paths"].get(path)
        if not self.pairs["index"].old:
            return True
        if original := isinstance(note, list) and note[5] and originals.read(comparison.folder, note[5]):
            return git_index.staged(original) != git_parts.staged(comparison.host, path)
        # Only with the log of HEAD in the change would a commit of the host's during the run have shown.
        return "logs/HEAD" not in self.pairs or self.git(["diff-index", "--cached", "--quiet", "HEAD", "--"]) is None

    def summary(self) -> str:
        said = [f"{_short(name)} {f'at {tip[:10]}' if tip else 'deleted'}" for name, tip in self.written.items()]
        return ", ".join(said) or "what is staged, checked out or packed"

    def kept_aside(self) -> dict[str, str]:
        """The references that hold the sandbox's commits once the change has taken the host's state."""
        kept = {}
        for name, tip in (*self.written.items(), *((_STASH, each) for each in self.stashes())):
            is_work = name in ("HEAD", _STASH) or name.startswith(("refs/heads/", "refs/tags/"))
            if not (tip and is_work and name.isprintable()) or {"", ".", ".."} & set(name.split("/")):
                continue
            is_free = self.hosts.get(name) == self.base.get(name) and name not in {"HEAD", _STASH, *self._checked_out}
            if is_free:
                kept[name] = tip
            elif self.git(["rev-list", "-1", tip, "--not", "--all"]) != b"":
                kept[f"{name if name.count('/') > 1 else 'refs/heads/' + _short(name)}-review-{tip[:8]}"] = tip
        return kept

    def remark(self, kept: dict[str, str]) -> str:
        names = ", ".join(map(_short, kept))
        return (
            f"{self.top}: you have changed the repository too, so the sandbox's HEAD, index and deleted branches are"
            f" dropped, and its edits are uncommitted{f'. Its commits are on {names}' * bool(kept)}"
        )

    def set_aside(self, kept: dict[str, str]) -> list[str]:
        """Leave nothing of the repository's state in the change but those. Returns the paths that it wrote."""
        comparison, top = self._comparison, self.top
        draft, like = f"{comparison.folder}/{os.urandom(8).hex()}.dropped", comparison.upper.look(top)
        names = sorted({*kept, *(folder for each in kept for folder in folders_above(each))})
        assert like
        os.mkdir(draft, 0o700)
        for name in names:
            if name in kept:
                with open(f"{draft}/{name}", "x") as file:
                    file.write(f"{kept[name]}\n")
            else:
                os.mkdir(f"{draft}/{name}")
            mode = (comparison.host.look(f"{top}/{name}") or like).st_mode & (0o666 if name in kept else 0o7777)
            nodes.describe(f"{draft}/{name}", (like.st_uid, like.st_gid), mode, {})
        flushing.flush_all(draft)
        # The references go last, and the new ones come at once.
        for name in sorted(comparison.upper.names(top), key=lambda each: each in ("refs", "packed-refs")):
            if git_parts.kind_of(f"{top}/{name}") == STATE:
                os.rename(name, f"{draft}/old-{name}", src_dir_fd=comparison.upper.at(f"{top}/{name}")[0])
        if kept:
            os.rename(f"{draft}/refs", "refs", dst_dir_fd=comparison.upper.at(f"{top}/refs")[0])
        workspace_store.drop(draft)
        return [f"{top}/{name}" for name in names]


def _short(name: str) -> str:
    return name.removeprefix("refs/").removeprefix("heads/")
