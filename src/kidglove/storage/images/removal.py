"""Removing images, and then whatever only they needed."""

from __future__ import annotations

import fcntl
import os

from kidglove.errors import KidgloveError
from kidglove.storage.images import image_store, layout
from kidglove.storage.images.staging import (
    locked,
    new_draft_path,
    paths_in,
    remove_all,
    take_out,
    unless_in_use,
    wanted_images,
)
from kidglove.storage.layers.snapshots import images_in_use


def remove(ref: str) -> None:
    """A name goes alone if its image has others. An id takes all its names with it."""
    names = layout.names()
    if image_store.is_id(ref):
        image_id = image_store.full_id(ref)
        going = [name for name in names if names[name] == image_id]
    elif (name := image_store.canonical(ref)) in names:
        image_id, going = names[name], [name]
    else:
        raise KidgloveError(f"no image is named {name}: see `kidglove image ls`")
    is_last = list(names.values()).count(image_id) == len(going)
    if is_last and image_id in images_in_use():
        raise KidgloveError(f"a snapshot needs the image {ref}: remove the snapshot first")
    with unless_in_use(image_id) as is_free:
        if is_last and not is_free:
            raise KidgloveError(f"a running process uses the image {ref}: end it first")
        for name in going:
            layout.drop_name(name)
    collect(images_in_use())


def collect(keep: set[str]) -> int:
    removed = 0
    with locked(layout.folder("drafts"), fcntl.LOCK_SH):
        for image_id in set(layout.ids()) - wanted_images(keep):
            if take_out(image_id, doomed := new_draft_path()):
                remove_all([doomed])
                removed += 1
    try:
        with locked(layout.folder("drafts"), fcntl.LOCK_EX | fcntl.LOCK_NB):
            _sweep()
    except BlockingIOError:
        pass  # Something is being added, and may need any of it.
    return removed


def _sweep() -> None:
    images = filter(None, map(layout.read, layout.ids()))
    needed = {digest.removeprefix("sha256:") for image in images for digest in image.layers}
    for name in set(os.listdir(layout.folder("layers"))) - needed:
        os.rename(f"{layout.folder('layers')}/{name}", new_draft_path())  # Half removed, it must not look like a layer.
    for kind in ("downloads", "locks"):
        for path in paths_in(kind):
            os.unlink(path)
    remove_all(paths_in("drafts"))
