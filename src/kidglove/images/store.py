"""Finding images by name, and removing them."""

from __future__ import annotations

from kidglove.errors import KidgloveError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.images.model import Image


def find(ref: str, *, progress: bool) -> Image:
    """By name or id, pulling it if absent. It is held against removal for as long as this process lives."""
    raise KidgloveError("this version cannot fetch images")


def collect(keep: set[str]) -> int:
    """Remove the images that have no name, are not held and are not in `keep`. Returns how many things went."""
    return 0
