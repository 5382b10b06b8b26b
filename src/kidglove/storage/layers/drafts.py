"""A snapshot in the making. Until it is published, nothing of it outlasts its reference."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kidglove.errors import KidgloveError
from kidglove.policy.places import write_atomically
from kidglove.storage.layers import copying, privileged
from kidglove.storage.layers.manifest import Layer, Manifest, new_id
from kidglove.storage.layers.snapshot_store import SnapshotReference, Store

LONGEST_CHAIN = 16


class Draft:
    def __init__(self, store: Store) -> None:
        self.reference = SnapshotReference(store, new_id())
        self._store = store
        self.folder = store.folder(self.reference.id)
        self._fresh: set[str] = set()

    def __enter__(self) -> Draft:
        try:
            os.mkdir(self.folder, 0o700)
        except OSError as error:
            self.__exit__(OSError, error, None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.reference.release()
        if isinstance(error, OSError):
            raise KidgloveError(f"cannot store a snapshot in {self._store.root}: {error.strerror}") from None

    def new_layer(self) -> tuple[str, str]:
        """Its id, and the empty folder to fill."""
        layer = new_id()
        os.mkdir(self._place(layer), 0o700)
        os.mkdir(f"{self._place(layer)}/tree", 0o700)
        self._fresh.add(layer)
        return layer, self._tree(layer)

    def shortened(self, chain: tuple[Layer, ...]) -> tuple[Layer, ...]:
        if len(chain) <= LONGEST_CHAIN:
            return chain
        count = how_many_to_merge([layer.entries for layer in chain])
        merged, tree = self.new_layer()
        trees = [self._tree(layer.id) for layer in chain[:count]]
        counts = privileged.call(copying.merge, trees, tree, copying.Manner(link_files=True))
        return Layer(merged, *counts), *chain[count:]

    def publish(self, manifest: Manifest, parent: str | None = None) -> None:
        for layer in manifest.layers:
            if layer.id in self._fresh:
                self._fresh.remove(layer.id)
                pin = f"{self._place(layer.id)}/pin"
                os.mknod(pin, 0o600)
                os.link(pin, f"{self.folder}/{layer.id}")
                os.rename(self._place(layer.id), self._store.layer(layer.id))
            elif parent is not None:
                os.link(f"{self._store.folder(parent)}/{layer.id}", f"{self.folder}/{layer.id}")
        for unused in self._fresh:
            privileged.remove(self._place(unused))
        write_atomically(f"{self.folder}/manifest", manifest.encode())

    def _place(self, layer: str) -> str:
        return f"{self.folder}/draft-{layer}"

    def _tree(self, layer: str) -> str:
        return f"{self._place(layer)}/tree" if layer in self._fresh else self._store.tree(layer)


def how_many_to_merge(entries: Sequence[int]) -> int:
    """The fewest top layers whose merging leaves each of the rest larger than all above it together.

    So an entry is linked anew only a logarithmic number of times. The bottom layer is never touched.
    """
    count, above = 2, 0
    for index, size in enumerate(entries[:-1]):
        if size <= above:
            count = max(count, index + 1)
        above += size
    return count
