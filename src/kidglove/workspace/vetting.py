"""Disarming the repositories that a sandbox made, since a shell prompt or an editor runs git in them unasked."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from kidglove.host import gitconfig
from kidglove.host.untrusted_paths import MOST_BYTES_READ, follow
from kidglove.text import shell_word
from kidglove.workspace import host_files, repos
from kidglove.workspace.file_rules import Quarantined, Restriction
from kidglove.workspace.locks import RUNS_IN_GIT


def vet(git_folders: dict[str, int], may_touch: Callable[[str], bool]) -> list[Quarantined]:
    """Set aside the hooks, and the settings that run programs, which were written after each folder's time."""
    found = []
    modules = {module: since_ns for top, since_ns in git_folders.items() for module in repos.module_folders(top)}
    for folder, since_ns in sorted((modules | git_folders).items()):
        for name in ("hooks", *repos.CONFIG_FILES):
            path = f"{folder}/{name}"
            entry = host_files.look(path)
            if entry is None or not may_touch(path):
                continue
            if name == "hooks":
                kept, is_armed = None, _has_new_hook(path, entry, since_ns)
            else:
                kept = _inert_part(path, may_touch) if entry.status.st_ctime_ns >= since_ns else None
                is_armed = kept is not None
            if is_armed and (moved_to := host_files.set_aside(path, replacement=kept)):
                found.append(Quarantined(path, moved_to, Restriction(RUNS_IN_GIT, f"--write {shell_word(path)}")))
    return found


def _has_new_hook(path: str, entry: host_files.Entry, since_ns: int) -> bool:
    if not stat.S_ISDIR(entry.status.st_mode) or not entry.status.st_mode & stat.S_IRUSR:
        return entry.status.st_ctime_ns >= since_ns
    hooks = [host_files.look(f"{path}/{name}") for name in host_files.names_in(path) if not name.endswith(".sample")]
    return any(max(hook.status.st_ctime_ns, entry.status.st_ctime_ns) >= since_ns for hook in hooks if hook)


def _inert_part(config: str, may_touch: Callable[[str], bool]) -> bytes | None:
    """None if all of it is inert."""
    content = host_files.read(config)
    try:
        if content is None or len(content) > MOST_BYTES_READ:
            return b""
        entries = gitconfig.parse(content)
        kept = [
            (key, value)
            for key, value in entries
            if gitconfig.is_inert(key, value)
            or (key == "core.worktree" and may_touch(follow(os.path.join(os.path.dirname(config), value))[0]))
        ]
        return None if kept == entries else gitconfig.render(kept)
    except ValueError:
        return b""
