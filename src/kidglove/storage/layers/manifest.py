"""What is recorded about a snapshot, and the spelling of the names in it."""

from __future__ import annotations

import json
import os
from _blake2 import blake2b

from kidglove.errors import KidgloveError
from kidglove.record import Record
from kidglove.text import printable

_LONGEST_NAME = 128


class Layer(Record):
    id: str
    entries: int
    size: int


class Manifest(Record):
    created: float
    workspace: str | None
    needs_workspace: bool
    image: str | None
    parts: dict[str, tuple[Layer, ...]]  # topmost first
    since_ns: int = 0  # Its changes were made to the workspace as it was then, or later. 0 if that is not known.

    @property
    def layers(self) -> list[Layer]:
        return [layer for chain in self.parts.values() for layer in chain]

    def encode(self) -> bytes:
        parts = {part: [[layer.id, layer.entries, layer.size] for layer in chain] for part, chain in self.parts.items()}
        body = json.dumps(self._asdict() | {"parts": parts}).encode()
        return _digest(body) + b"\n" + body

    @classmethod
    def decode(cls, stored: bytes) -> Manifest:
        """Raises ValueError if it is not as it was written."""
        digest, _, body = stored.partition(b"\n")
        if digest != _digest(body):
            raise ValueError("its record has changed")
        fields = json.loads(body)
        parts = {part: tuple(Layer(*layer) for layer in chain) for part, chain in fields.pop("parts").items()}
        return cls(**fields, parts=parts)


def _digest(body: bytes) -> bytes:
    return blake2b(body, digest_size=16).hexdigest().encode()


def new_id() -> str:
    return os.urandom(8).hex()


def is_id(text: str) -> bool:
    return len(text) == 16 and not text.strip("0123456789abcdef")


def is_word(text: object) -> bool:
    """Safe as a file name, in a mount option and on a terminal."""
    if not isinstance(text, str) or not text.isascii() or len(text) > _LONGEST_NAME:
        return False
    return text[:1].isalnum() and all(char.isalnum() or char in "._-+:" for char in text)


def check_name(name: object) -> None:
    if not is_word(name) or is_id(str(name)):
        raise KidgloveError(
            f"'{printable(str(name)[:200])}' cannot name a snapshot: use up to {_LONGEST_NAME} letters, digits and "
            "._-+: that start with a letter or digit, and do not look like an id"
        )
