"""The user's global git settings as a sandbox gets them: all that shapes a commit, and nothing that holds a secret.

They are read here rather than by asking git, which would cost as much as starting the sandbox.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from kidglove.host import gitconfig, system
from kidglove.host.shares import Share
from kidglove.host.untrusted_paths import follow, read_regular
from kidglove.policy.paths import holds_credentials, is_within, real_home, xdg_folder
from kidglove.policy.patterns import glob_matches
from kidglove.record import Record
from kidglove.workspace import host_files, redact

Entries = tuple[tuple[str, str], ...]

_DEEPEST_INCLUDE = 10
_DEEPEST_CONDITION = 3
# All that a sandbox gets if it shares no folder, and so may serve somebody else.
_IDENTITY = frozenset(
    {
        *("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol", "core.excludesfile"),
        *("pull.rebase", "pull.ff"),
    }
)
# Git's own sections, but for those about reaching servers. Of any other, only switches are known to be no secret.
_SECTIONS = frozenset(
    {
        *("add", "advice", "alias", "am", "apply", "author", "blame", "branch", "checkout", "clean", "clone"),
        *("color", "column", "commit", "committer", "core", "diff", "feature", "fetch", "filter", "format", "gc"),
        *("gpg", "grep", "hook", "i18n", "index", "init", "lfs", "log", "mailmap", "merge", "notes", "pack"),
        *("pretty", "protocol", "pull", "push", "rebase", "receive", "remote", "rerere", "revert", "safe"),
        *("stash", "status", "submodule", "tag", "trailer", "transfer", "user", "versionsort", "worktree"),
    }
)
_SWITCHES = frozenset(("true", "false", "yes", "no", "on", "off", "0", "1"))
# These reach for the host's terminal, logins or folders. `*` is a whole section.
_HOSTS_OWN = frozenset(
    {
        *("core.askpass", "core.editor", "core.fsmonitor", "core.gitproxy", "core.pager", "core.sshcommand"),
        *("credential.*", "http.*", "init.templatedir", "lfs.storage", "pager.*", "remote.proxy", "trace2.*"),
    }
)
_SIGNS_OF_A_LOGIN = ("auth", "curl", "http", "key", "pass", "secret", "token", "wget")
_FILES = frozenset(
    {
        *("blame.ignorerevsfile", "commit.template", "core.attributesfile", "core.excludesfile", "diff.orderfile"),
        *("gpg.ssh.allowedsignersfile", "mailmap.file"),
    }
)
_HOOK_PREFIXES = ("pre-", "post-", "prepare-commit-msg", "commit-msg", "applypatch-msg", "reference-transaction")


class GitSettings(Record):
    """In git's order, with includes followed. Those that only git can judge are left as they are."""

    entries: Entries
    git_folder: str | None  # the workspace's, if there is a workspace

    @classmethod
    def read(cls, git_folder: str | None) -> GitSettings:
        folder = f"{xdg_folder('XDG_CONFIG_HOME', '.config')}/git"
        chosen = os.environ.get("GIT_CONFIG_GLOBAL")
        entries = [("core.excludesfile", f"{folder}/ignore"), ("core.attributesfile", f"{folder}/attributes")]
        for file in [chosen] if chosen else [f"{folder}/config", f"{real_home()}/.gitconfig"]:
            entries += _entries(file, git_folder, 0)
        return cls(tuple(entries), git_folder)

    @property
    def hooks_path(self) -> str | None:
        return dict(self.entries).get("core.hookspath")

    def hooks(self, is_plantable: Callable[[str], bool]) -> tuple[list[Share], list[tuple[str, str]]]:
        """What must be shown for the hooks to run, and the links that lead there. Git skips a missing one silently."""
        if not (self.git_folder and self.hooks_path and self.hooks_path.startswith(("/", "~/"))):
            return [], []
        named = gitconfig.expand(self.hooks_path, "/")
        folder = follow(named)[0]
        hooks = [f"{named}/{name}" for name in host_files.names_in(folder) if name.startswith(_HOOK_PREFIXES)]
        hooks = [hook for hook in hooks if os.path.isfile(hook) and os.access(hook, os.X_OK)]
        shown: dict[str, Share] = {}
        links: dict[str, str] = {}
        # Hooks often load their neighbours, so the whole folder comes, unless it holds far more than hooks.
        is_broad = is_within(os.path.realpath(real_home()), folder) or system.holds_system_folder(folder)
        for path in hooks if is_broad or not hooks else [named, *hooks]:
            real, passed = follow(path)
            if not (any(map(is_plantable, passed)) or _is_private(real)):
                shown[real] = Share(real, real)
                links |= {link: follow(link)[0] for link in passed}
        return list(shown.values()), list(links.items())

    def files(
        self, folder: str, is_hidden: Callable[[str], object], lfs_storage: Iterable[tuple[str, str]]
    ) -> tuple[tuple[str, bytes], ...]:
        """What to put in `folder`. As the system's config, `gitconfig` yields to the sandbox's and a repository's own.

        `lfs_storage` pairs each read-only git folder with a writable one: Git LFS stores a file even to compare it.
        """
        files: list[tuple[str, bytes]] = []

        def add(content: bytes) -> str:
            files.append((f"gitconfig.{len(files)}", content))
            return f"{folder}/{files[-1][0]}"

        def carried(entries: Entries, depth: int) -> Iterator[tuple[str, str]]:
            for key, value in _without_secrets(entries, is_whole=self.git_folder is not None):
                if gitconfig.is_include(key):
                    if depth < _DEEPEST_CONDITION:
                        included = tuple(_entries(value, self.git_folder, 0))
                        yield key, add(gitconfig.render(carried(included, depth + 1)))
                elif key in _FILES and value.startswith(("/", "~/")):
                    real = follow(gitconfig.expand(value, "/"))[0]
                    content = read_regular(real)
                    if content is not None and not (is_hidden(real) or _is_private(real)):
                        yield key, add(content)
                else:
                    yield key, gitconfig.expand(value, "") if key in ("core.hookspath", "safe.directory") else value

        entries = list(carried(self.entries, 0))
        for git_folder, storage in lfs_storage:
            literal = "".join(f"\\{char}" if char in "*?[\\" else char for char in git_folder)
            if "\n" not in literal:
                entries.append((f"includeif.gitdir:{literal}.path", add(gitconfig.render([("lfs.storage", storage)]))))
        # Git stores the raw file when an optional filter fails, and one may fail only because it is sandboxed.
        filters = self._clean_filters() if self.git_folder else []
        defaults = [*((f"{name}.smudge", "cat") for name in filters), ("include.path", "/etc/gitconfig")]
        entries += [(f"{name}.required", "true") for name in filters]
        return (*files, ("gitconfig", gitconfig.render(defaults + entries))) if entries else ()

    def _clean_filters(self) -> list[str]:
        keys = (key for key, value in dict(self.entries).items() if value and key.startswith("filter."))
        return [key.removesuffix(".clean") for key in keys if key.endswith(".clean")]


def _is_private(path: str) -> bool:
    return holds_credentials(path, os.path.realpath(real_home())) or system.is_special(path)


@lru_cache(maxsize=8)
def _without_secrets(entries: Entries, *, is_whole: bool) -> Entries:
    last = dict(entries)
    entries = tuple((key, value) for key, value in entries if key not in _FILES or value == last[key])
    if not is_whole:
        return tuple(entry for entry in entries if entry[0] in _IDENTITY)
    return tuple((key, value) for key, value in entries if gitconfig.is_include(key) or _is_carried(key, value))


def _is_carried(key: str, value: str) -> bool:
    section, _, name = gitconfig.split_key(key)
    if not section or not _HOSTS_OWN.isdisjoint((f"{section}.{name}", f"{section}.*")):
        return False
    if section == "alias" and value.startswith("!") and any(sign in value.lower() for sign in _SIGNS_OF_A_LOGIN):
        return False
    return (section in _SECTIONS or value.lower() in _SWITCHES) and not redact.is_git_secret(key, value)


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> Entries:
    return tuple(gitconfig.parse(content))


def _entries(file: str, git_folder: str | None, depth: int) -> Iterator[tuple[str, str]]:
    try:
        entries = _parsed(read_regular(file) or b"") if depth <= _DEEPEST_INCLUDE else ()
    except ValueError:
        return  # git itself will say what is wrong with it
    here = os.path.dirname(file)
    for key, value in entries:
        condition = gitconfig.split_key(key)[1] or ""
        if not gitconfig.is_include(key):
            yield key, value
        elif condition.startswith(("onbranch:", "hasconfig:")):
            if redact.without_url_secrets(condition) == condition:
                yield key, gitconfig.expand(value, here)
        elif key == "include.path" or _holds(condition, here, git_folder):
            yield from _entries(gitconfig.expand(value, here), git_folder, depth + 1)


def _holds(condition: str, here: str, git_folder: str | None) -> bool:
    kind, _, pattern = condition.partition(":")
    if kind not in ("gitdir", "gitdir/i") or git_folder is None:
        return False
    suffix = "**" if pattern.endswith("/") else ""
    is_anchored = pattern.startswith(("/", "~/", "./"))
    pattern = os.path.realpath(gitconfig.expand(pattern, here)) if is_anchored else f"**/{pattern}"
    return glob_matches(f"{pattern}/{suffix}", git_folder, kind == "gitdir/i")
