"""What a front end needs beyond the public classes: starting early, checking the host, clearing up."""

from __future__ import annotations

import os
import sys


def warm_up() -> None:
    """Start the zygote now, so that it loads while the caller does."""
    if sys.platform == "linux":
        from kidglove.backends.launcher.source import zygote

        zygote.start()


def collect_garbage() -> tuple[dict[str, int], list[str]]:
    """Remove what killed owners left, and caches. Returns counts by kind, and what the sweep had to report."""
    from kidglove.api.denials import for_quarantined
    from kidglove.backends.launcher import client
    from kidglove.linux import cgroups
    from kidglove.policy.places import state_folder
    from kidglove.workspace import recovery

    sessions, moved = recovery.sweep()
    groups = cgroups.remove_abandoned(client.find_cgroups())
    indexes = os.listdir(state_folder("index"))
    for name in indexes:
        try:
            os.unlink(f"{state_folder('index')}/{name}")
        except FileNotFoundError:
            pass
    counts = {"abandoned sandboxes": sessions, "cgroups": groups, "cached scans": len(indexes)}
    return counts, [str(for_quarantined(each)) for each in moved]
