"""Finding, extending and removing images, by name or id."""

from __future__ import annotations

import fcntl
import json
import os

from kidglove.errors import KidgloveError
from kidglove.host.sessions import name_for
from kidglove.storage.images import host_image, layout, reference
from kidglove.storage.images.host_image import OPENED
from kidglove.storage.images.layout import HOST, Image, Stored, part_name
from kidglove.storage.images.staging import (
    StagingArea,
    flatten,
    locked,
    new_draft_path,
    paths_in,
    remove_all,
    take_out,
    unless_in_use,
    wanted_images,
)
from kidglove.storage.layers import snapshots
from kidglove.storage.layers.snapshots import images_in_use

SHORT_ID = 12


def find(ref: str, *, progress: bool) -> Image:
    """By name or id, pulling it if absent. It is held against removal for as long as this process lives."""
    return obtain(ref, progress=progress).image()


def obtain(ref: str, *, progress: bool) -> Stored:
    if is_id(ref):
        stored = layout.acquire(full_id(ref))
        if stored is None:
            raise _no_such(ref)
        if host_image.opens_a_closed_folder(stored):
            raise KidgloveError(
                f"the image {ref} would show a folder that the host has closed since: start from `host`"
            )
        return stored
    name = canonical(ref)
    image_id = layout.named(name)
    stored = layout.read(image_id) if image_id else None
    is_outdated = stored is not None and host_image.is_outdated(stored)
    if stored and not is_outdated and (acquired := layout.acquire(stored.id)):
        return acquired
    if name == HOST:
        return host_image.make(progress=progress, instead_of=image_id)
    if is_outdated:
        raise KidgloveError(f"{name} was built on `host`, and the host has changed since: build it again")
    if image_id:
        raise KidgloveError(f"the image {name} is damaged: pull, import or build it again")
    return pull(name, progress=progress)


def pull(ref: str, *, progress: bool) -> Stored:
    """Fetch what the name stands for now, even if an image of that name is here."""
    if is_id(ref):
        raise KidgloveError(f"{ref} is an id, and a registry needs a name: NAME:TAG or NAME@sha256:DIGEST")
    if canonical(ref) == HOST:
        return host_image.make(progress=progress, instead_of=layout.named(HOST))
    from kidglove.storage.images import importing

    return importing.pull(reference.parse(ref), progress=progress)


def canonical(ref: str) -> str:
    return HOST if ref.lower() == HOST else str(reference.parse(ref))


def new_name(text: str) -> str:
    """For an image that is imported or built."""
    if is_id(text) or "@" in text or canonical(text) in (HOST, f"{HOST}:latest"):
        raise KidgloveError("an image cannot be named `host`, or like an id or a digest: choose another name")
    return canonical(text)


def is_id(ref: str) -> bool:
    digits = ref.lower().removeprefix("sha256:")
    return SHORT_ID <= len(digits) <= 64 and reference.is_hex(digits)


def full_id(ref: str) -> str:
    matches = [each for each in layout.ids() if each.startswith(ref.lower().removeprefix("sha256:"))]
    if len(matches) > 1:
        raise KidgloveError(f"several images have an id that starts with {ref}: give more of it")
    if not matches:
        raise _no_such(ref)
    return matches[0]


def _no_such(ref: str) -> KidgloveError:
    return KidgloveError(f"no image has the id {ref}: see `kidglove image ls`")


# Images that are another image plus one command.


def step_key(base: Stored, command: str) -> str:
    return name_for(json.dumps([base.id, command]))


def cached_step(key: str) -> Stored | None:
    matches = (stored for stored in map(layout.read, layout.ids()) if stored and stored.step == key)
    return next(filter(None, (layout.acquire(stored.id) for stored in matches)), None)


def keep_step(staging: StagingArea, base: Stored, key: str, snapshot: snapshots.Snapshot) -> Stored:
    """Only the image's own folders are taken: not the workspace, nor /tmp."""
    draft = staging.draft()
    for number, target in enumerate(base.targets):
        layers = [*snapshot._layers(part_name(target)), base.layer(target)]
        flatten(layers, f"{draft}/{number}", is_lowest=target == "/")
    if base.host:
        os.link(f"{base.folder}/{OPENED}", f"{draft}/{OPENED}")
    # The same command can give other files another time, so the id is not the key.
    return staging.publish(draft, base._replace(id=os.urandom(32).hex(), parent=base.id, step=key))


# Removing images, and then whatever only they needed.


def remove(ref: str) -> None:
    """A name goes alone if its image has others. An id takes all its names with it."""
    names = layout.names()
    if is_id(ref):
        image_id = full_id(ref)
        going = [name for name in names if names[name] == image_id]
    elif (name := canonical(ref)) in names:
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
