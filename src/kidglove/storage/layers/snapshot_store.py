"""Where snapshots and their layers lie, and clearing them away.

    names/NAME              a symlink whose text is a snapshot's id
    snapshots/ID/manifest   written last: without it there is no snapshot
    snapshots/ID/LAYER      a hard link to that layer's pin
    layers/LAYER/tree       the files
    layers/LAYER/pin        an empty file, whose link count says whether a snapshot uses the layer
    layers/LAYER/seal       a fingerprint, once a named snapshot uses the layer

A layer is pinned before it appears, and afterwards only by way of a held snapshot that pins it already. So one
that has lost its last pin never gains another, and no lock on the whole store is needed.
"""

from __future__ import annotations

import os

from kidglove.errors import KidgloveError
from kidglove.policy.places import state_folder
from kidglove.storage.layers import privileged
from kidglove.storage.layers.manifest import Manifest, is_id, is_word
from kidglove.storage.layers.references import unheld


class Store:
    def __init__(self) -> None:
        self.root = state_folder("snapshots", "1")  # The number is the format's version.
        if not os.path.isdir(f"{self.root}/names"):
            for folder in ("layers", "snapshots", "names"):
                os.makedirs(f"{self.root}/{folder}", 0o700, exist_ok=True)

    def folder(self, identity: str) -> str:
        return f"{self.root}/snapshots/{identity}"

    def layer(self, layer: str) -> str:
        return f"{self.root}/layers/{layer}"

    def tree(self, layer: str) -> str:
        return f"{self.layer(layer)}/tree"

    def identities(self) -> list[str]:
        return [name for name in os.listdir(f"{self.root}/snapshots") if is_id(name)]

    def manifest(self, identity: str) -> Manifest:
        with open(f"{self.folder(identity)}/manifest", "rb") as file:
            return Manifest.decode(file.read())

    def named(self, name: str) -> str | None:
        try:
            identity = os.readlink(f"{self.root}/names/{name}") if is_word(name) else ""
        except FileNotFoundError:
            return None
        return identity if is_id(identity) else None

    def names(self) -> dict[str, str]:
        """Each name, with its snapshot's id."""
        return {name: found for name in sorted(os.listdir(f"{self.root}/names")) if (found := self.named(name))}

    def add_name(self, name: str, identity: str) -> None:
        try:
            os.symlink(identity, f"{self.root}/names/{name}")
        except FileExistsError:
            if self.named(name) != identity:
                raise name_taken(name) from None
        folder = os.open(f"{self.root}/names", os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def drop_names(self, identity: str, keep: str | None = None) -> None:
        for name, found in self.names().items():
            if found == identity and name != keep:
                try:
                    os.unlink(f"{self.root}/names/{name}")
                except FileNotFoundError:
                    pass

    def clear(self, identity: str) -> bool:
        """Remove a snapshot, with the layers that only it uses, unless it is held or named."""
        folder = self.folder(identity)
        with unheld(self.root, identity) as free:
            if not free or identity in self.names().values() or not os.path.isdir(folder):
                return False
            if os.path.exists(f"{folder}/manifest"):
                os.unlink(f"{folder}/manifest")
            orphans = [name for name in os.listdir(folder) if is_id(name) and self._unpin(folder, name)]
        for path in (*map(self.layer, orphans), folder):
            privileged.remove(path)
        return True

    def _unpin(self, folder: str, layer: str) -> bool:
        """Whether that was the last pin. In a store restored without its hard links, only `collect` can tell."""
        try:
            ours = os.stat(f"{folder}/{layer}")
            os.unlink(f"{folder}/{layer}")
            pin = os.stat(f"{self.layer(layer)}/pin")
        except FileNotFoundError:
            return False
        return os.path.samestat(ours, pin) and pin.st_nlink == 1

    def collect(self) -> int:
        cleared = sum(self.clear(identity) for identity in self.identities())
        unused = set(os.listdir(f"{self.root}/layers"))
        for identity in self.identities():
            try:
                unused.difference_update(os.listdir(self.folder(identity)))
            except FileNotFoundError:
                continue
        for layer in unused:
            try:
                if os.stat(f"{self.layer(layer)}/pin").st_nlink > 1:
                    continue
            except FileNotFoundError:
                pass
            privileged.remove(self.layer(layer))
        return cleared


def name_taken(name: str) -> KidgloveError:
    return KidgloveError(f"there is a snapshot named {name} already: choose another, or `kidglove snapshot rm {name}`")
