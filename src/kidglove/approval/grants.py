"""Access beyond the policy: checking a request, wording it, finding one in a failure, and saving it."""

from __future__ import annotations

import fcntl
import json
import os
import shlex
from collections.abc import Iterable, Sequence

from kidglove.approval.questions import Access
from kidglove.errors import PolicyError
from kidglove.host import shares
from kidglove.host.sessions import label_for
from kidglove.policy.hosts import Rule
from kidglove.policy.layering import READ_ONLY, WORKSPACE_WRITE
from kidglove.policy.model import Policy
from kidglove.policy.paths import (
    holds_credentials,
    is_within,
    nearest_existing,
    real_home,
    state_folder,
    write_atomically,
)
from kidglove.record import Record
from kidglove.text import printable, shell_word

VERSION = 1

MOST_GRANTS = 20  # more than a person can weigh in one question
_FLAGS = {"read": "--read", "write": "--write", "hosts": "--allow-host", "git": "--git"}


# The answers "always", kept for each workspace where no sandbox can see them.


class Saved(Record):
    commands: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    git: tuple[str, ...] = ()  # "commit", or nothing

    def __or__(self, other: Saved) -> Saved:
        pairs = zip(self._asdict().values(), other._asdict().values(), strict=True)
        return Saved(*(tuple(dict.fromkeys(ours + theirs)) for ours, theirs in pairs))


def load_saved(workspace: str | None) -> Saved:
    if workspace is None:
        return Saved()
    path = _path(workspace)
    try:
        with open(path, "rb") as file:
            return _parse(json.load(file))
    except FileNotFoundError:
        return Saved()
    except (OSError, ValueError, RecursionError) as problem:
        cause = f"the saved answers in {path} cannot be read ({problem})"
        raise PolicyError(printable(f"{cause}: mend the file, or run `kidglove approve --forget`")) from None


def save(workspace: str, more: Saved) -> None:
    folder = os.open(state_folder("answers"), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        document = {"version": VERSION, "workspace": workspace, **(load_saved(workspace) | more)._asdict()}
        write_atomically(_path(workspace), json.dumps(document, indent=2).encode() + b"\n")
    finally:
        os.close(folder)


def forget_saved(workspace: str) -> bool:
    try:
        os.unlink(_path(workspace))
    except FileNotFoundError:
        return False
    return True


def _path(workspace: str) -> str:
    return f"{state_folder('answers')}/{label_for(workspace)}.json"


def _parse(document: object) -> Saved:
    if not isinstance(document, dict) or document.get("version") != VERSION:
        raise ValueError(f"this kidglove reads version {VERSION}")
    lists = [document.get(name, []) for name in Saved._fields]
    if not all(isinstance(each, list) and all(isinstance(entry, str) for entry in each) for each in lists):
        raise ValueError("expected lists of strings")
    return Saved(*map(tuple, lists))


def wanted(access: Access, policy: Policy, workspace: str | None, cwd: str) -> Saved:
    """What the policy lacks of the request, with real paths. Raises PolicyError for what cannot be granted."""
    read, write, hosts = (_strings(each) for each in (access.read, access.write, access.hosts))
    if len(read) + len(write) + len(hosts) > MOST_GRANTS:
        raise PolicyError(f"at most {MOST_GRANTS} paths and hosts can be asked for at once: name their folders")
    is_read_only = policy.sandbox == READ_ONLY
    if access.git_commit and is_read_only and workspace:
        write = [*write, workspace]
    read, write = ([_absolute(path, cwd) for path in paths] for paths in (read, write))
    files = Policy(filesystem={"read": read, "write": write}).filesystem
    # This refuses a path that leads through a link of the sandbox's, so the person sees where it really leads.
    shares.resolve(workspace, widened(policy, Saved(read=files.read, write=files.write)))
    granted = policy.filesystem
    granted_write = {*granted.write, *([] if is_read_only else [workspace])}
    return Saved(
        read=tuple(path for path in map(os.path.realpath, files.read) if path not in {*granted.read, *granted_write}),
        write=tuple(_granted_for(path, is_read_only) for path in files.write if path not in granted_write),
        hosts=tuple(host for host in hosts if not set(host_rules(host)) <= set(policy.network.allow)),
        git=("commit",) if access.git_commit and granted.git != "commit" else (),
    )


def host_rules(host: str) -> tuple[Rule, ...]:
    return Policy(network={"allow": [host]}).network.allow


def widened(policy: Policy, grants: Saved, workspace: str | None = None) -> Policy:
    """Unlike a merge, this can make one path writable in a sandbox that stays read-only."""
    layer, files = policy._layer, policy.filesystem
    files = files._replace(
        read=files.read + grants.read,
        write=files.write + tuple(path for path in grants.write if path != workspace),
        git="commit" if grants.git else files.git,
    )
    allow = policy.network.allow + tuple(rule for host in grants.hosts for rule in host_rules(host))
    mode = WORKSPACE_WRITE if workspace in grants.write else layer.sandbox
    return Policy._of(layer._replace(sandbox=mode, filesystem=files, network=policy.network._replace(allow=allow)))


def as_flags(grants: Saved) -> tuple[str, ...]:
    return tuple(
        f"{flag} {shell_word(value)}{_warning(value) if field in ('read', 'write') else ''}"
        for field, flag in _FLAGS.items()
        for value in getattr(grants, field)
    )


def after_failure(denials: Iterable[tuple[str, str]], workspace: str, had: Access | None) -> Access | None:
    """Given (target, fix) pairs. A fix that comes with a warning, or is not a grant, is not offered.

    Nor is a host: its connection was kept waiting and asked about when it was made.
    """
    found: dict[str, list[str]] = {flag: [] for flag in ("--read", "--write", "--git")}
    for target, fix in denials:
        try:
            words = shlex.split(fix)
        except ValueError:
            continue
        if words == ["--sandbox", WORKSPACE_WRITE]:
            words = ["--write", workspace if is_within(target, workspace) else nearest_existing(target)]
        if len(words) % 2 == 0 and set(words[::2]) <= found.keys():
            for flag, value in zip(words[::2], words[1::2], strict=True):
                found[flag].append(value)
    had = had or Access()
    before = tuple(_strings(had.read)), tuple(_strings(had.write)), had.git_commit
    read, write = (tuple(dict.fromkeys((*old, *found[flag]))) for old, flag in zip(before[:2], found, strict=False))
    git_commit = had.git_commit or bool(found["--git"])
    if (read, write, git_commit) == before or had.unsandboxed:
        return None
    return Access(
        read, write, had.hosts, git_commit, reason="the sandbox stopped it; a yes runs it again from the start"
    )


def _strings(given: Sequence[str]) -> list[str]:
    entries = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in entries):
        raise PolicyError("paths and hosts are asked for as lists of strings")
    return list(dict.fromkeys(map(os.fspath, entries)))


def _absolute(path: str, cwd: str) -> str:
    if not path:
        raise PolicyError("an empty path cannot be granted: name a file or folder")
    return path if path.startswith("~") else os.path.join(cwd, path)


def _granted_for(path: str, is_read_only: bool) -> str:
    real = os.path.realpath(path)
    if is_read_only and not os.path.exists(real):
        raise PolicyError(f"{printable(real)} does not exist: ask for its folder")
    return real


def _warning(path: str) -> str:
    home = os.path.realpath(real_home())
    if is_within(home, path):
        return "  (YOUR WHOLE HOME)"
    return "  (HOLDS YOUR KEYS)" * holds_credentials(path, home)
