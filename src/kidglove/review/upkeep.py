"""Bringing a shelf up to date."""

from __future__ import annotations

import os

from kidglove.review import store
from kidglove.review.store import Shelf


def recover(shelf: Shelf) -> None:
    """Nothing applies a change yet, so nothing can have been interrupted."""


def settle(shelf: Shelf, id: str, *, keep_empty: bool = False) -> int:
    count = len(os.listdir(f"{shelf.change(id)}/upper"))
    if not count and not keep_empty:
        store.drop(shelf.change(id))
    return count
