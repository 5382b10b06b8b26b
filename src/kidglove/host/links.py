"""Following symbolic links with open eyes: a sandbox may have planted any that lies in a writable folder."""

import os

_MOST_LINKS = 40


def follow(path: str) -> tuple[str, list[str]]:
    """Return the real path, which need not exist, and each link that was passed on the way to it."""
    real, links = "", list[str]()
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            here = f"{real}/{name}"
            try:
                target = os.readlink(here) if len(links) < _MOST_LINKS else None
            except (OSError, ValueError):
                target = None
            if target is None:
                real = here
            else:
                links.append(here)
                real = "" if target.startswith("/") else real
                pending += target.split("/")[::-1]
    return real or "/", links
