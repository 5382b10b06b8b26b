"""Mounting a writable layer over read-only ones."""

from __future__ import annotations

import os

from kidglove.core.linux import mounts
from kidglove.core.plan import IDMAP_STEP, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.core.plan import Overlay

OVERLAY_STEP = "mounting a writable layer"


def mount(overlay: Overlay, target: int, owners: int | None, park: Callable[[int], None]) -> None:
    """With `owners`, a user namespace, the layers' owners are translated through it.

    An overlay takes only attached mounts as layers, so `park` must attach each where no command can reach it.
    """

    def opened(path: str, *, is_ours: bool = True) -> int:
        with step(OVERLAY_STEP):
            handle = mounts.open_exact(path)
        if owners is None or not is_ours:
            return handle
        with step(IDMAP_STEP):
            tree = mounts.clone(handle)
            os.close(handle)
            mounts.restrict(tree, 0, owners=owners)
            park(tree)
        return tree

    top = opened(overlay.folder)
    lowers = [opened(layer) for layer in overlay.layers]
    if overlay.host_folder:
        lowers.append(opened(overlay.host_folder, is_ours=overlay.personal))
    # Before Linux 5.19 an overlay refuses layers with translated owners.
    with step(OVERLAY_STEP if owners is None else IDMAP_STEP):
        mounts.overlay(lowers, top, target)
    for handle in (top, *lowers):
        os.close(handle)
