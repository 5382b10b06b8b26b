"""Removing images, and then whatever only they needed."""

from __future__ import annotations

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kidglove.errors import KidgloveError
from kidglove.storage.images import image_store, layout, trees
from kidglove.storage.images.staging import locked, new_draft_path
from kidglove.storage.layers.snapshots import images_in_use

_RETIRED = ".retired"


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
    with _unless_held(image_id) as is_free:
        if is_last and not is_free:
            raise KidgloveError(f"a running process uses the image {ref}: end it first")
        for name in going:
            layout.drop_name(name)
    collect_unused()


def collect_unused() -> None:
    collect(set(images_in_use()))


def collect(keep: set[str]) -> int:
    removed = 0
    with locked(layout.folder("drafts"), fcntl.LOCK_SH):
        for image_id in set(layout.ids()) - _wanted(keep):
            if _take_out(image_id, doomed := new_draft_path()):
                trees.remove([doomed])
                removed += 1
    try:
        with locked(layout.folder("drafts"), fcntl.LOCK_EX | fcntl.LOCK_NB):
            _sweep()
    except BlockingIOError:
        pass  # Something is being added, and may need any of it.
    return removed


def retire(image_id: str) -> None:
    """Remove a replaced image, if nothing needs it, without keeping a sandbox from starting.

    Some disks take many seconds. What is left when this process ends goes the next time, or with `gc`.
    """
    if image_id not in _wanted(set(images_in_use())):
        _take_out(image_id, new_draft_path() + _RETIRED)
    doomed = [path for path in _paths_in("drafts") if path.endswith(_RETIRED)]
    threading.Thread(target=_remove_quietly, args=(doomed,), daemon=True).start()


def _remove_quietly(folders: list[str]) -> None:
    with suppress(OSError, KidgloveError):
        trees.remove(folders)


def _take_out(image_id: str, to: str) -> bool:
    with _unless_held(image_id) as is_free, suppress(FileNotFoundError):
        # Only a holder names an image, so the names cannot come to include this one now.
        if is_free and image_id not in layout.names().values():
            os.rename(f"{layout.folder('images')}/{image_id}", to)
            return True
    return False


def _wanted(keep: set[str]) -> set[str]:
    """With the images that they were built on, which are the next build's cache."""
    wanted, pending = set(), [*keep, *layout.names().values()]
    while pending:
        if (image_id := pending.pop()) not in wanted:
            wanted.add(image_id)
            if (stored := layout.read(image_id)) and stored.parent:
                pending.append(stored.parent)
    return wanted


def _sweep() -> None:
    images = filter(None, map(layout.read, layout.ids()))
    needed = {digest.removeprefix("sha256:") for image in images for digest in image.layers}
    for name in set(os.listdir(layout.folder("layers"))) - needed:
        os.rename(f"{layout.folder('layers')}/{name}", new_draft_path())  # Half removed, it must not look like a layer.
    for kind in ("downloads", "locks"):
        for path in _paths_in(kind):
            os.unlink(path)
    trees.remove(_paths_in("drafts"))


def _paths_in(kind: str) -> list[str]:
    return [entry.path for entry in os.scandir(layout.folder(kind))]


@contextmanager
def _unless_held(image_id: str) -> Iterator[bool]:
    with ExitStack() as stack:
        is_free = True
        try:
            path = f"{layout.folder('images')}/{image_id}/{layout.DESCRIPTION}"
            stack.enter_context(locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            is_free = False
        except FileNotFoundError:
            pass
        yield is_free
