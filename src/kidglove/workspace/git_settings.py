"""The user's global git settings as a sandbox gets them: what shapes a commit, less what may be a secret.

They are read here rather than by asking git, which would cost as much as starting the sandbox.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from itertools import chain

from kidglove.host import gitconfig, system
from kidglove.host.shares import Share
from kidglove.host.untrusted_paths import follow, read_regular
from kidglove.policy.paths import holds_credentials, is_within, real_home, xdg_folder
from kidglove.policy.patterns import glob_matches
from kidglove.workspace import host_files, redact

Entries = tuple[tuple[str, str], ...]

_MOST_FILES = 100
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
        *("credential.*", "diff.external", "http.*", "init.templatedir", "lfs.storage", "pager.*", "remote.proxy"),
        "trace2.*",
    }
)
_USER = frozenset(("name", "email", "signingkey", "useconfigonly"))
# Commands that git would silently do without, and so commit something else. Others only show things.
_NEEDED_COMMANDS = frozenset(("clean", "command", "driver", "process", "smudge"))
_COMMANDS = _NEEDED_COMMANDS | {"cmd", "defaultkeycommand", "textconv"}
_SIGNS_OF_A_LOGIN = (" -k", " -p", " -u", "auth", "curl", "http", "key", "login", "openssl", "pass", "secret", "token")
_LEFT_OUT = "echo 'kidglove: this command in your git settings may hold a secret, so it stays outside' >&2; false"
_FILES = frozenset(
    {
        *("blame.ignorerevsfile", "commit.template", "core.attributesfile", "core.excludesfile", "diff.orderfile"),
        *("gpg.ssh.allowedsignersfile", "mailmap.file"),
    }
)
_HOOK_PREFIXES = ("pre-", "post-", "prepare-commit-msg", "commit-msg", "applypatch-msg", "reference-transaction")


class GitSettings:
    """`git_folder` is the workspace's, if there is a workspace."""

    def __init__(self, git_folder: str | None) -> None:
        self._git_folder = git_folder
        self._sources: list[str] = []
        self._conditional: list[Entries] = []  # the includes that only git can judge, which entries name by number
        folder = f"{xdg_folder('XDG_CONFIG_HOME', '.config')}/git"
        chosen = os.environ.get("GIT_CONFIG_GLOBAL")
        entries = [("core.excludesfile", f"{folder}/ignore"), ("core.attributesfile", f"{folder}/attributes")]
        for file in [f"{folder}/config", f"{real_home()}/.gitconfig"] if chosen is None else [chosen]:
            entries += self._read(file)
        self._entries = tuple(entries)
        self.hooks_path = dict(entries).get("core.hookspath")

    def _read(self, file: str) -> Iterator[tuple[str, str]]:
        if not file or len(self._sources) >= _MOST_FILES:
            return
        self._sources.append(os.path.abspath(file))
        try:
            entries = _parsed(read_regular(file) or b"")
        except ValueError:
            return  # git itself will say what is wrong with it
        here = os.path.dirname(file)
        for key, value in entries:
            condition = gitconfig.split_key(key)[1] or ""
            if not gitconfig.is_include(key):
                yield key, value
            elif key == "include.path" or _holds(condition, here, self._git_folder):
                yield from self._read(gitconfig.expand(value, here))
            elif condition.startswith(("onbranch:", "hasconfig:")) and not redact.is_git_secret(key, ""):
                self._conditional.append(tuple(self._read(gitconfig.expand(value, here))))
                yield key, str(len(self._conditional) - 1)

    def _every_entry(self) -> Iterator[tuple[str, str]]:
        return chain(self._entries, *self._conditional)

    def _named(self, keys: Container[str]) -> list[str]:
        values = dict.fromkeys(value for key, value in self._every_entry() if key in keys)
        return [gitconfig.expand(value, "/") for value in values if value.startswith(("/", "~/"))]

    def paths(self) -> set[str]:
        """The files that it is read from, and the links to them. Whoever can write one chooses what is shown."""
        return {step for real, links in map(follow, self._sources + self._named(_FILES)) for step in (real, *links)}

    def hooks(self, is_plantable: Callable[[str], bool]) -> tuple[list[Share], list[tuple[str, str]]]:
        """What must be shown for the hooks to run, and the links that lead there. Git skips a missing one silently."""
        shown: dict[str, Share] = {}
        links: dict[str, str] = {}
        for named in self._named(("core.hookspath",)):
            folder = follow(named)[0]
            hooks = [f"{named}/{name}" for name in host_files.names_in(folder) if name.startswith(_HOOK_PREFIXES)]
            hooks = [hook for hook in hooks if os.path.isfile(hook) and os.access(hook, os.X_OK)]
            for path in [named, *hooks] if hooks and self._is_for_hooks_alone(folder) else hooks:
                real, passed = follow(path)
                if not (any(map(is_plantable, passed)) or _is_private(real)):
                    shown[real] = Share(real, real)
                    links |= {link: follow(link)[0] for link in passed}
        return list(shown.values()), list(links.items())

    def _is_for_hooks_alone(self, folder: str) -> bool:
        """Then all of it is shown, since hooks often load their neighbours."""
        others = (follow(path)[0] for path in (real_home(), *self._sources))
        return "hook" in os.path.basename(folder).lower() and not any(is_within(path, folder) for path in others)

    def files(
        self, folder: str, may_show: Callable[[str], bool], lfs_folders: Iterable[str], lfs_storage: str
    ) -> tuple[tuple[str, bytes], ...]:
        """What to put in `folder`. As the system's config, `gitconfig` yields to the sandbox's and a repository's own.

        Git LFS stores a file even to compare it, so the read-only `lfs_folders` get a writable `lfs_storage`.
        """
        files: dict[bytes, str] = {}

        def add(content: bytes) -> str:
            return f"{folder}/{files.setdefault(content, f'gitconfig.{len(files)}')}"

        def carried(entries: Entries) -> Iterator[tuple[str, str]]:
            for key, value in _without_secrets(entries, is_whole=self._git_folder is not None):
                if gitconfig.is_include(key):
                    yield key, add(gitconfig.render(carried(self._conditional[int(value)])))
                elif key in _FILES and value.startswith(("/", "~/")):
                    path = gitconfig.expand(value, "/")
                    content = read_regular(path)
                    if content is not None and may_show(path) and not _is_private(follow(path)[0]):
                        yield key, add(content)
                else:
                    yield key, gitconfig.expand(value, "") if key in ("core.hookspath", "safe.directory") else value

        entries = list(carried(self._entries))
        for git_folder in lfs_folders:
            literal = "".join(f"\\{char}" if char in "*?[\\" else char for char in git_folder).replace("\n", "?")
            entries.append((f"includeif.gitdir:{literal}.path", add(gitconfig.render([("lfs.storage", lfs_storage)]))))
        if not entries:
            return ()
        # A required filter must have both halves.
        filters = [_filter_of(*entry) for entry in self._every_entry()] if self._git_folder else []
        defaults = [*((f"{name}.smudge", "cat") for name in filters if name), ("include.path", "/etc/gitconfig")]
        return *((name, content) for content, name in files.items()), (
            "gitconfig",
            gitconfig.render(defaults + entries),
        )


def _is_private(path: str) -> bool:
    return holds_credentials(path, os.path.realpath(real_home())) or system.is_special(path)


@lru_cache(maxsize=8)
def _without_secrets(entries: Entries, *, is_whole: bool) -> Entries:
    last = dict(entries)
    entries = tuple((key, value) for key, value in entries if key not in _FILES or value == last[key])
    if not is_whole:
        return tuple(entry for entry in entries if entry[0] in _IDENTITY)
    kept = [(key, shown) for key, value in entries if (shown := _shown(key, value)) is not None]
    # Git stores the raw file when an optional filter fails, and one may fail only because it is sandboxed.
    return *kept, *((f"{name}.required", "true") for entry in last.items() if (name := _filter_of(*entry)))


def _filter_of(key: str, value: str) -> str | None:
    name, _, part = key.rpartition(".")
    return name if value and name.startswith("filter.") and part in ("clean", "process") else None


def _shown(key: str, value: str) -> str | None:
    if gitconfig.is_include(key):
        return value
    section, _, name = gitconfig.split_key(key)
    if not section or not _HOSTS_OWN.isdisjoint((f"{section}.{name}", f"{section}.*")):
        return None
    if (section == "alias" and value.startswith("!")) or (section == "user" and name not in _USER):
        return None
    if section not in _SECTIONS and value.lower() not in _SWITCHES:
        return None
    is_command = name in _COMMANDS and section != "alias"
    if redact.is_git_secret(key, value) or (is_command and any(sign in value.lower() for sign in _SIGNS_OF_A_LOGIN)):
        return _LEFT_OUT if is_command and name in _NEEDED_COMMANDS and not redact.is_git_secret(key, "") else None
    return value


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> Entries:
    return tuple(gitconfig.parse(content))


def _holds(condition: str, here: str, git_folder: str | None) -> bool:
    kind, _, pattern = condition.partition(":")
    if kind not in ("gitdir", "gitdir/i") or git_folder is None:
        return False
    suffix = "**" if pattern.endswith("/") else ""
    is_anchored = pattern.startswith(("/", "~/", "./"))
    pattern = os.path.realpath(gitconfig.expand(pattern, here)) if is_anchored else f"**/{pattern}"
    return glob_matches(f"{pattern}/{suffix}", git_folder, kind == "gitdir/i")
