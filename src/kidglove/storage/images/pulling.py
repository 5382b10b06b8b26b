"""Bringing an image from a registry into the store."""

from __future__ import annotations

import os

from kidglove.storage.images import layout, manifests
from kidglove.storage.images.compression import most_bytes
from kidglove.storage.images.progress import Progress
from kidglove.storage.images.reference import Reference
from kidglove.storage.images.registry import Repository
from kidglove.storage.images.staging import StagingArea


def pull(reference: Reference, *, progress: bool) -> layout.Stored:
    with Progress(progress) as display, StagingArea() as workshop:
        display.say(f"pulling {reference}")
        repository = Repository(reference)
        manifest = manifests.choose_manifest(repository.top_manifest(), repository.manifest)
        content = repository.configuration(manifest.configuration)
        configuration = manifests.read_configuration(content, len(manifest.layers))

        def provide(position: int) -> None:
            blob = manifest.layers[position]
            which = f"layer {position + 1} of {len(manifest.layers)} of {reference}"
            path = f"{layout.folder('downloads')}/{blob.digest.removeprefix('sha256:')}"
            with workshop.alone(f"download-{blob.digest}"):
                repository.download(blob, path, lambda done: display.count(which, done, blob.size))
                display.say(f"unpacking {which}")
                workshop.unpack(path, configuration.layers[position], most_bytes(os.path.getsize(path)))
                os.unlink(path)

        stored = workshop.assemble(configuration, provide)
        layout.set_name(str(reference), stored.id)
        return stored
