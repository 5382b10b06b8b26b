"""Where a coding agent is installed, and the least of the host that it needs to read in order to start."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kidglove.host import system
from kidglove.host.links import follow, leads_into
from kidglove.policy.paths import is_within, normalise
from kidglove.policy.places import real_home

# Installers use these without always putting them on PATH.
_USUAL_FOLDERS = (".local/bin", ".claude/local/node_modules/.bin")


def locate(program: str, exposed: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the folder that has the program's name in it, and the paths to grant.

    `exposed` are the folders that sandboxes write to. A link in one of them could lead anywhere, so it earns nothing.
    """
    folders = [normalise(entry) for entry in os.environ.get("PATH", "").split(":") if entry.startswith("/")]
    for folder in (*folders, *(f"{real_home()}/{name}" for name in _USUAL_FOLDERS)):
        entry = f"{folder}/{program}"
        real, links = follow(entry)
        if not (os.path.isfile(real) and os.access(real, os.X_OK)):
            continue
        if leads_into(entry, [os.path.realpath(top) for top in exposed]):
            break
        package = _package(real)
        # A link such as `current` is on the way to the program. One such as /home leads to far more.
        on_the_way = [link for link in links if is_within(follow(link)[0], package)]
        return folder, [path for path in dict.fromkeys((package, entry, *on_the_way)) if not _is_visible(path)]
    return None, []


def _package(program: str) -> str:
    """Never the agent's own folder in the home, which holds its login."""
    outer, found, inner = program.partition("/node_modules/")
    if found:
        # The scope, or pnpm's store: either also holds the package with this platform's binary.
        return f"{outer}{found}{inner.partition('/')[0]}"
    folder = os.path.dirname(program)
    releases = (each for each in (folder, os.path.dirname(folder)) if os.path.isfile(f"{each}/codex-package.json"))
    return next(releases, program)


def _is_visible(path: str) -> bool:
    return system.is_system(path) and not is_within(path, real_home())
