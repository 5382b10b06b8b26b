"""What a front end needs beyond the public classes: starting early, and clearing up."""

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
    from kidglove.backends.nested import shelf
    from kidglove.host.sessions import abandoned
    from kidglove.images import removal
    from kidglove.layers import privileged, snapshots
    from kidglove.linux import cgroups
    from kidglove.policy.places import state_folder
    from kidglove.review import actions
    from kidglove.workspace import recovery

    sessions, moved = recovery.sweep()
    for session in abandoned():
        if not recovery.has_journal(session):
            privileged.remove(session.folder)  # A layer with files of other users inside.
    groups = cgroups.remove_abandoned(client.find_cgroups())
    indexes = os.listdir(state_folder("index"))
    for name in indexes:
        try:
            os.unlink(f"{state_folder('index')}/{name}")
        except FileNotFoundError:
            pass
    counts = {"abandoned sandboxes": sessions, "cgroups": groups, "cached scans": len(indexes)}
    counts |= {"snapshots": snapshots.collect(), "reviews": actions.collect()}
    counts["image layers"] = removal.collect(snapshots.images_in_use())
    counts["outdated guests"] = shelf.collect()
    return counts, [str(for_quarantined(each)) for each in moved]
