"""What is recorded about a snapshot, and the spelling of the names in it."""

from __future__ import annotations

import json
import os
import stat
from _blake2 import blake2b

from kidglove.core.linux.syscall import checked, libc
from kidglove.errors import KidgloveError
from kidglove.host.nodes import extents
from kidglove.policy.paths import write_atomically
from kidglove.record import Record
from kidglove.storage.layers.walk import FOLDER, Entry, closed_after, entries_of
from kidglove.text import printable

_LONGEST_NAME = 128

_SMALL = 32 << 20
_BLOCK = 4096
_CHECKSUM_FILE = "seal"


class Layer(Record):
    id: str
    entries: int
    size: int
    has_links: bool = True  # A file may have several names in it. Version 1 does not say.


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
        parts = {part: [list(layer._asdict().values()) for layer in chain] for part, chain in self.parts.items()}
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


# Noticing that a stored layer has been damaged. Run through `privileged.call`.
# Every name, mode, size, time of change, link and attribute is covered. Contents are too in a small layer; in a large
# one that would cost more than the sandbox it is opened for.


def write_checksums(layers: dict[str, Layer]) -> None:
    """Record a checksum for the layers, by their folders, that have none yet."""
    for folder, layer in layers.items():
        if not os.path.exists(f"{folder}/{_CHECKSUM_FILE}"):
            write_atomically(f"{folder}/{_CHECKSUM_FILE}", _checksum(folder, layer))


def flush_filesystem(folder: str) -> None:
    with closed_after(os.open(folder, FOLDER)) as descriptor:
        checked("syncfs", libc.syncfs(descriptor))


def are_intact(layers: dict[str, Layer], must_have_checksum: bool) -> bool:
    try:
        for folder, layer in layers.items():
            os.stat(f"{folder}/tree")
            if must_have_checksum or os.path.exists(f"{folder}/{_CHECKSUM_FILE}"):
                with open(f"{folder}/{_CHECKSUM_FILE}", "rb") as file:
                    if file.read() != _checksum(folder, layer):
                        return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _checksum(folder: str, layer: Layer) -> bytes:
    """Owners are left out, as they read differently once a user's subordinate ids change."""
    digest = blake2b(digest_size=32)
    with entries_of(f"{folder}/tree") as entries:
        for entry in entries:
            digest.update(b"\n" if entry is None else _facts(entry))
            if entry and entry.kind == stat.S_IFREG and layer.size <= _SMALL:
                _add_content(entry, digest)
    return digest.hexdigest().encode()


def _facts(entry: Entry) -> bytes:
    status = entry.status
    facts = [os.fsencode(entry.name).hex(), f"{status.st_mode:o}", "opaque" * entry.opaque]
    if entry.kind == stat.S_IFREG:
        facts += [str(status.st_size), str(status.st_mtime_ns)]
    elif entry.kind == stat.S_IFLNK:
        facts.append(os.fsencode(entry.target()).hex())
    facts += [f"{os.fsencode(name).hex()}={value.hex()}" for name, value in entry.attributes().items()]
    return f"{' '.join(facts)}\n".encode()


def _add_content(entry: Entry, digest: blake2b) -> None:
    """Blocks of zeros count as holes, since a file system may turn one into the other."""
    with closed_after(entry.open()) as file:
        for start, length in extents(file, entry.status.st_size):
            for offset in range(start - start % _BLOCK, start + length, _BLOCK):
                if block := os.pread(file, _BLOCK, offset).rstrip(b"\0"):
                    digest.update(b"%d %d " % (offset, len(block)) + block)
