"""Which parts of a git folder can make the host's git run code, and what a sandbox may put in them."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from kidglove.host import gitconfig
from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within, parents_of
from kidglove.workspace import host_files, repos

Settings = dict[str, list[str]]  # a key without values is one that is removed
MayLeadTo = Callable[[str, bool], bool]  # whether git may be pointed to that path, as to a git folder or a worktree

# The kinds of part. The first never reaches the host, and the others do when their content is harmless.
CODE, CONFIG, POINTER, COMMON, STEPS, STRATEGY, OPTIONS = (
    *("code", "config", "pointer", "commondir", "steps", "strategy", "options"),
)
_PARTS = {
    **dict.fromkeys(repos.CONFIG_FILES, CONFIG),
    **dict.fromkeys(("hooks", "remotes", "branches"), CODE),  # The last two name remotes, in an older way.
    "rebase-merge/git-rebase-todo": STEPS,
    "rebase-merge/strategy": STRATEGY,
    "sequencer/todo": STEPS,
    "sequencer/opts": OPTIONS,
}
FOLDERS_OF_PARTS = frozenset(("hooks", "remotes", "branches", "rebase-merge", "sequencer"))
# With some of these, a folder becomes a git folder.
SIGNS = ("HEAD", "objects", "commondir", "worktrees")
NAMES = FOLDERS_OF_PARTS | {*repos.CONFIG_FILES, *(name.lower() for name in SIGNS), ".git"}

_GITS_FOLDERS = FOLDERS_OF_PARTS | {
    *("logs", "refs", "objects", "info", "modules", "worktrees", "rebase-apply", "rr-cache", "lfs", "reftable")
}
_STRATEGIES = ("ort", "recursive", "resolve", "octopus", "ours", "subtree")
_STEPS = frozenset(
    b"p pick r reword e edit s squash f fixup b break d drop l label t reset m merge u update-ref noop revert".split()
)
# They say where a push goes, or what it overwrites there.
_OF_PUSHING = ("url", "pushurl", "push", "mirror", "pushremote", "pushdefault")
_TEMPORARY = (
    "tmp_",
    ".tmp-",
    "incoming-",
    "index.",
    "MERGE_",
    "AUTO_MERGE",
    "SQUASH_MSG",
    "BISECT_",
    "packed-refs.",
    "next-index",
)
# What a person removes by hand when git has stopped half-way.
_LEFTOVERS = ("rebase-merge", "rebase-apply", "sequencer", "gc.log", "gc.pid")


def is_git_folder(folder: str, exists: Callable[[str], bool] = os.path.lexists) -> bool:
    """It errs towards yes. The folder that a worktree has in common with others needs no HEAD of its own."""
    if os.path.basename(folder).casefold() == ".git":
        return True
    if exists(f"{folder}/objects"):
        return exists(f"{folder}/HEAD") or exists(f"{folder}/worktrees")
    return exists(f"{folder}/commondir") and exists(f"{folder}/HEAD")


def enclosing_git_folder(path: str) -> str | None:
    """The nearest. A worktree that is kept within a bare repository is no part of it."""
    for folder in parents_of(path):
        if is_git_folder(folder):
            first = path[len(folder) + 1 :].partition("/")[0]
            is_worktree = first.casefold() not in _GITS_FOLDERS and os.path.lexists(f"{folder}/{first}/.git")
            return None if is_worktree and not folder.casefold().endswith("/.git") else folder
    return None


def places_named(part: str, path: str, content: bytes) -> list[str]:
    """Where a harmless file points git to."""
    named = (grouped(content) or {}).get("core.worktree", []) if part == CONFIG else []
    named += [os.fsdecode(content.rstrip(b"\r\n")).removeprefix("gitdir: ")] * (part == POINTER)
    return [follow(os.path.join(os.path.dirname(path), each))[0] for each in named]


def part_named(names: list[str]) -> str | None:
    """For a path within a git folder, by its lower-case components."""
    if names[0] == "hooks" and len(names) == 2 and names[1].endswith(".sample"):
        return None
    return _PARTS.get(names[0]) or _PARTS.get("/".join(names[:2])) or (CODE if len(names) == 1 else None)


def is_harmless(part: str, path: str, content: bytes, may_lead_to: MayLeadTo) -> bool:
    line = os.fsdecode(content.rstrip(b"\r\n"))
    folder = os.path.dirname(path)
    if part == POINTER:
        real, links = follow(os.path.join(folder, line.removeprefix("gitdir: ")))
        return line.startswith("gitdir: ") and line.isprintable() and not links and may_lead_to(real, False)
    if part == COMMON:
        worktrees = os.path.dirname(folder)
        common = os.path.dirname(worktrees)
        return worktrees == f"{common}/worktrees" and line in ("../..", common)
    if part == STEPS:
        steps = (words[0] for words in map(bytes.split, content.split(b"\n")) if words)
        return all(step in _STEPS or not step[:1].isalnum() for step in steps)  # The rest are comments.
    if part == STRATEGY:
        return line in _STRATEGIES
    settings = grouped(content)
    if part == OPTIONS:
        return settings is not None and all(name in _STRATEGIES for name in settings.get("options.strategy", ()))
    return part == CONFIG and settings is not None and not refused_changes(path, {}, settings, {}, may_lead_to)


def grouped(config: bytes) -> Settings | None:
    settings: Settings = {}
    try:
        for key, value in gitconfig.parse(config):
            settings.setdefault(key, []).append(value)
    except ValueError:
        return None
    return settings


def changes_between(old: Settings, new: Settings) -> Settings:
    return {key: new.get(key, []) for key in old | new if old.get(key) != new.get(key)}


def refused_changes(
    path: str, hosts: Settings, changes: Settings, remotes: Settings, may_lead_to: MayLeadTo
) -> Settings:
    """`remotes` are the URLs that the host's remotes have, or had. A repository that a sandbox made has none."""

    def is_inert(key: str, value: str) -> bool:
        if key == "core.worktree":  # as a submodule has
            real, links = follow(os.path.join(os.path.dirname(path), value))
            return "/modules/" in path and not links and may_lead_to(real, True)
        return gitconfig.is_inert(key, value)

    def redirects_a_push(key: str, values: list[str]) -> bool:
        section, subsection, name = gitconfig.split_key(key)
        if not remotes or not values:
            return bool(remotes) and name == "pushurl" and changes.get(f"remote.{subsection}.url") != []
        if section == "remote" and subsection is not None:
            return name in _OF_PUSHING and f"remote.{subsection}.url" in remotes and values != remotes.get(key)
        if section == "branch" and name == "remote":  # which can be a URL or a path too
            return any(value != "." and f"remote.{value}.url" not in hosts | changes for value in values)
        return section in ("remote", "branch") and name in _OF_PUSHING

    return {
        key: values
        for key, values in changes.items()
        if not all(is_inert(key, value) for value in (*values, *hosts.get(key, ()))) or redirects_a_push(key, values)
    }


def armed_part(folder: str, at: str, may_lead_to: MayLeadTo) -> str | None:
    """What keeps an ordinary folder from becoming a git folder, at the path `at`."""
    unlistable: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=unlistable.append):
        # Git writes through a link, wherever that leads.
        if link := next((name for name in (*folders, *files) if os.path.islink(f"{parent}/{name}")), None):
            return f"{parent}/{link}"
    if unlistable:
        return str(unlistable[0].filename)
    for name, part in _PARTS.items():
        path = f"{folder}/{name}"
        entry = host_files.look(path)
        if entry is None:
            continue
        if part == CODE:
            if any(not each.endswith(".sample") or name != "hooks" for each in host_files.names_in(path)):
                return path
            continue
        # Through another name or an open descriptor, it could be changed later without a word.
        is_fixed = stat.S_ISREG(entry.status.st_mode) and entry.status.st_nlink == 1 and not host_files.is_open(path)
        content = host_files.read_whole(path) if is_fixed else None
        if content is None or not is_harmless(part, f"{at}/{name}", content, may_lead_to):
            return path
    return None


def is_link_probe(name: str) -> bool:
    """`git init` tries whether links work."""
    return len(name) == 7 and name[0] == "t" and name.isalnum()


def is_housekeeping(outermost: str, path: str, *, is_folder: bool) -> bool:
    """Whether a removal is one that git's own work explains, whoever makes the call."""
    names = path[len(outermost) + 1 :].split("/")
    if names[0] == "worktrees" and len(names) > 1:
        pointer = host_files.read(f"{outermost}/worktrees/{names[1]}/gitdir") or b""
        if not os.path.lexists(os.fsdecode(pointer.partition(b"\0")[0].strip())):
            return True
    inner = (each for each in parents_of(path) if is_within(each, outermost) and os.path.lexists(f"{each}/HEAD"))
    git_folder = next((each for each in inner if is_git_folder(each) or os.path.lexists(f"{each}/config")), outermost)
    names = path[len(git_folder) + 1 :].split("/")
    name, top = names[-1], names[0]
    if name.endswith(".lock") or top in _LEFTOVERS or names[:2] == ["lfs", "tmp"] or (is_folder and len(names) > 2):
        return True
    if len(names) == 1:
        return name.endswith("_HEAD") or name.startswith(_TEMPORARY) or is_link_probe(name)
    if top == "objects" and (name.endswith(".keep") or any(each.startswith(_TEMPORARY) for each in names)):
        return True
    is_collecting = top == "objects" and os.path.lexists(f"{git_folder}/gc.pid")
    return is_collecting or os.path.lexists(f"{git_folder}/{'/'.join(names[top == 'logs' :])}.lock")
