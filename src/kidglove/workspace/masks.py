"""Deciding which files to mask."""

from __future__ import annotations

import _socket
import os
import stat
from collections.abc import Callable

from kidglove.host.untrusted_paths import follow
from kidglove.text import shell_word
from kidglove.workspace import host_files, secrets
from kidglove.workspace.file_rules import SOCKET, UNLISTABLE, Restriction, Rules
from kidglove.workspace.secrets import Disguise

GIT_CONFIG = "git config"
_BACKUP_ENDINGS = ("~", ".swp", ".swo", ".bak", ".orig", ".save", ".tmp", "#")


class Masks:
    """A secret that the sandbox made itself, such as a test's key, is left alone. All others are the host's."""

    def __init__(self, rules: Rules, is_shown: Callable[[str], bool]) -> None:
        self._rules = rules
        self._is_shown = is_shown
        self._in_head: dict[tuple[int, str], bytes] = {}
        self._hosts: dict[tuple[int, str], Disguise] = {}
        self._left_alone: dict[tuple[int, str], tuple[int, int, int]] = {}
        self.has_seen_sandbox_files = False
        self.links: dict[str, str] = {}  # the links by which alone a masked file is recognised, and that file

    def choose(self, candidates: list[tuple[str, str]], *, sandbox_active: bool) -> dict[str, Restriction]:
        names: dict[str, dict[str, str]] = {}
        for named, kind in candidates:
            names.setdefault(follow(named)[0], {})[named] = kind
        chosen: dict[str, Disguise] = {}
        fresh: dict[str, tuple[host_files.Entry, Disguise]] = {}
        contents: dict[str, bytes] = {}
        places: dict[str, tuple[int, str]] = {}
        for path, kinds in names.items():
            entry = host_files.look(path)
            if entry is None or path in self._rules.readable:
                continue
            places[path] = entry.place
            known = self._hosts.get(entry.place)
            if known is None and self._left_alone.get(entry.place) == entry.version:
                continue
            is_git_config = GIT_CONFIG in kinds.values()
            if known is None and sandbox_active and not is_git_config and not self._is_backup(entry):
                self._left_alone[entry.place] = entry.version
                self.has_seen_sandbox_files = True
                continue
            content = host_files.read(path)
            disguise = _strictest({_disguise(named, path, kind, entry, content) for named, kind in kinds.items()})
            if known:
                # Half-way through being rewritten it may look harmless, so once masked it stays masked.
                harmless = known if known.content is None else known._replace(content=content)
                chosen[path] = self._hosts[entry.place] = disguise or harmless
            elif disguise:
                fresh[path] = entry, disguise
                if content is not None and not is_git_config:
                    contents[path] = content
            else:
                self._left_alone[entry.place] = entry.version

        as_committed = _unchanged_since_commit(contents)
        for path, (entry, disguise) in fresh.items():
            if path in as_committed:
                self._left_alone[entry.place] = entry.version
            else:
                chosen[path] = self._hosts[entry.place] = disguise
        if self._rules.git_commit and contents and not sandbox_active:
            from kidglove.workspace import committed

            # Git would take any other mask for an edit, and `git commit -a` would commit it.
            edited = [path for path in contents if path not in as_committed]
            for path, content in committed.versions(edited, self._is_shown).items():
                self._in_head[fresh[path][0].place] = content
        for path, disguise in chosen.items():
            chosen[path] = disguise._replace(content=self._in_head.get(places[path], disguise.content))
        self.links = {
            link: path
            for path in chosen
            for named in names[path]
            for link in follow(named)[1]
            if path not in names[path] or not _is_masked_unlinked(path, names[path][path])
        }
        return {
            path: Restriction(f"it is {disguise.what}", f"--read {shell_word(path)}", disguise.content)
            for path, disguise in chosen.items()
        }

    def _is_backup(self, entry: host_files.Entry) -> bool:
        """An editor's copy of a masked file."""
        folder, name = entry.place
        stems = [name.removesuffix(ending) for ending in _BACKUP_ENDINGS if name.endswith(ending)]
        return any((folder, original) in self._hosts for stem in stems for original in (stem, stem[1:]))


def _unchanged_since_commit(contents: dict[str, bytes]) -> set[str]:
    if not contents:
        return set()
    from kidglove.workspace import committed

    return committed.unchanged(contents)


def _strictest(disguises: set[Disguise | None]) -> Disguise | None:
    """A sandbox can give a file more names with links, and must not thereby choose how it is redacted."""
    found = sorted(filter(None, disguises), key=lambda disguise: disguise.what)
    if len({disguise.content for disguise in found}) > 1:
        return found[0]._replace(content=None)
    return found[0] if found else None


def _disguise(named: str, path: str, kind: str, entry: host_files.Entry, content: bytes | None) -> Disguise | None:
    """`named` is the path under which the file was found, `path` where that leads."""
    mode = entry.status.st_mode
    if kind == UNLISTABLE:
        return Disguise(None, "a folder that could not be searched for secrets")
    if kind == SOCKET:
        return Disguise(None, "a socket of the host") if _is_listening(path) else None
    if content is None:
        # A password manager may serve .env through a FIFO, and the owner of a closed file can open it up.
        is_data = stat.S_ISREG(mode) or stat.S_ISFIFO(mode)
        return Disguise(None, "a file that could not be searched for secrets") if is_data else None
    if kind == GIT_CONFIG:
        shown = secrets.disguise_git_config(content)
        return None if shown is None else Disguise(shown, "a git config with credentials")
    folder, name = os.path.split(named)
    folder_name = os.path.basename(folder)
    if secrets.is_suspect(folder_name, name):
        return secrets.disguise(folder_name, name, content)
    return secrets.UNREADABLE_KEY if secrets.is_worth_a_look(name) and secrets.holds_private_key(content) else None


def _is_masked_unlinked(path: str, kind: str) -> bool:
    entry = host_files.look(path)
    return entry is not None and _disguise(path, path, kind, entry, host_files.read(path)) is not None


def _is_listening(path: str) -> bool:
    """A dead socket stays unmasked, so that a server inside can replace it. The listener notices nothing."""
    if not hasattr(os, "O_PATH"):
        return True  # On macOS it cannot be asked without following links.
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            probe.connect(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)
    except (ConnectionRefusedError, FileNotFoundError):
        return False
    except OSError:
        pass  # Most often a listener of another type.
    finally:
        probe.close()
    return True
