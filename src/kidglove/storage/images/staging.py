"""Adding to the store, so that neither a second process nor a kill at any point leaves anything half made."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kidglove.errors import KidgloveError
from kidglove.host.system import is_special
from kidglove.policy.paths import is_within
from kidglove.storage.images import layout, trees
from kidglove.storage.images.layout import Stored
from kidglove.storage.images.manifests import Configuration, mismatch
from kidglove.storage.images.owners import ONE_ID, ownership


@contextmanager
def locked(path: str, how: int, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def new_draft_path() -> str:
    return f"{layout.folder('drafts')}/{os.urandom(8).hex()}"


class StagingArea:
    """While one is open, no layer, download or draft is collected."""

    def __enter__(self) -> StagingArea:
        self._lock = locked(layout.folder("drafts"), fcntl.LOCK_SH)
        self._lock.__enter__()
        self._drafts: list[str] = []
        return self

    def __exit__(self, *_: object) -> None:
        try:
            trees.remove(list(filter(os.path.lexists, self._drafts)))
        finally:
            self._lock.__exit__(None, None, None)

    def draft(self) -> str:
        self._drafts.append(new_draft_path())
        os.mkdir(self._drafts[-1], 0o700)
        return self._drafts[-1]

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """Wait for any other process that is making the thing of this name."""
        with locked(f"{layout.folder('locks')}/{name}", fcntl.LOCK_EX, os.O_CREAT):
            yield

    def unpack(self, archive: str, digest: str, most: int) -> None:
        """Keep the archive's files as the layer `digest`, if that is the hash of its plain bytes."""
        tree = f"{self.draft()}/tree"
        if trees.unpack(archive, tree, most) != digest:
            raise mismatch(digest)
        os.rename(os.path.dirname(tree), layer_folder(digest))

    def assemble(self, configuration: Configuration, provide: Callable[[int], None]) -> Stored:
        """`provide` is asked to unpack each layer that is missing, by its position."""
        with self.alone(configuration.id):
            if stored := layout.hold(configuration.id):
                return stored
            for position, digest in enumerate(configuration.layers):
                with self.alone(f"layer-{digest}"):
                    if not os.path.isdir(layer_folder(digest)):
                        provide(position)
            draft = self.draft()
            layers = [f"{layer_folder(digest)}/tree" for digest in reversed(configuration.layers)]
            trees.flatten(layers, f"{draft}/0", is_lowest=True)
            if workdir := _workdir(configuration):
                trees.make_folder(f"{draft}/0", workdir, 0o777 if configuration.user else 0o755)
            return self.publish(draft, Stored(**configuration._asdict())._replace(workdir=workdir))

    def publish(self, draft: str, description: Stored, *, size: int = 0) -> Stored:
        """Make the draft an image, and hold it."""
        if ownership() == ONE_ID and not description.parent:
            trees.suit_one_id(f"{draft}/0")
        description = description._replace(size=size or trees.size(draft), created=time.time_ns())
        with open(f"{draft}/{layout.DESCRIPTION}", "x") as file:
            json.dump({"version": layout.VERSION} | description._asdict(), file)
        place = f"{layout.folder('images')}/{description.id}"
        if os.path.lexists(place):  # but could not be read
            os.rename(place, self.draft())
        with locked(f"{draft}/{layout.DESCRIPTION}", fcntl.LOCK_SH):  # It has no name yet, and would be collected.
            os.rename(draft, place)
            stored = layout.hold(description.id)
        if stored is None:
            raise KidgloveError(f"{place} was removed as soon as it was made: try again")
        return stored


def _workdir(configuration: Configuration) -> str:
    """A sandbox mounts over some folders. And an image's own user could not write to the usual, empty workspace."""
    path = os.path.normpath("/" + configuration.workdir.lstrip("/"))
    if is_special(path) or any(is_within(path, folder) for folder in ("/tmp", "/var/tmp", "/dev")):
        return "/workspace" if configuration.user else ""
    return path


def layer_folder(digest: str) -> str:
    return f"{layout.folder('layers')}/{digest.removeprefix('sha256:')}"
