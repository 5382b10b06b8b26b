"""Images that are another image plus one command."""

from __future__ import annotations

import json
import os

from kidglove.host.sessions import name_for
from kidglove.storage.images import layout
from kidglove.storage.images.host_image import OPENED
from kidglove.storage.images.layout import Stored
from kidglove.storage.images.model import part_name
from kidglove.storage.images.staging import StagingArea, flatten
from kidglove.storage.layers import snapshots


def step_key(base: Stored, command: str) -> str:
    return name_for(json.dumps([base.id, command]))


def cached(key: str) -> Stored | None:
    matches = (stored for stored in map(layout.read, layout.ids()) if stored and stored.step == key)
    return next(filter(None, (layout.hold(stored.id) for stored in matches)), None)


def keep(staging: StagingArea, base: Stored, key: str, snapshot: snapshots.Snapshot) -> Stored:
    """Only the image's own folders are taken: not the workspace, nor /tmp."""
    draft = staging.draft()
    for number, target in enumerate(base.targets):
        layers = [*snapshot._layers(part_name(target)), base.layer(target)]
        flatten(layers, f"{draft}/{number}", is_lowest=target == "/")
    if base.host:
        os.link(f"{base.folder}/{OPENED}", f"{draft}/{OPENED}")
    # The same command can give other files another time, so the id is not the key.
    return staging.publish(draft, base._replace(id=os.urandom(32).hex(), parent=base.id, step=key))
