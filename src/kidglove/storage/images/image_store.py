"""Finding images by name or id."""

from __future__ import annotations

from kidglove.errors import KidgloveError
from kidglove.storage.images import host_image, layout, reference
from kidglove.storage.images.layout import Stored
from kidglove.storage.images.model import HOST, Image

SHORT_ID = 12


def find(ref: str, *, progress: bool) -> Image:
    """By name or id, pulling it if absent. It is held against removal for as long as this process lives."""
    return obtain(ref, progress=progress).image()


def obtain(ref: str, *, progress: bool) -> Stored:
    if is_id(ref):
        stored = layout.hold(full_id(ref))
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
    if stored and not is_outdated and (acquired := layout.hold(stored.id)):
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
