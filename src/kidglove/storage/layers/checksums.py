"""Noticing that a stored layer has been damaged. Run through `privileged.call`.

Every name, mode, size, time of change, link and attribute is covered. Contents are too in a small layer; in a
large one that would cost more than the sandbox it is opened for.
"""

from __future__ import annotations

import os
import stat
from _blake2 import blake2b

from kidglove.core.linux.syscall import checked, libc
from kidglove.policy.places import write_atomically
from kidglove.storage.layers.manifest import Layer
from kidglove.storage.layers.walk import FOLDER, Entry, extents, walk

_SMALL = 32 << 20
_BLOCK = 4096


def seal(layers: dict[str, Layer]) -> None:
    """Fingerprint the layers, by their folders, that have no seal yet."""
    for folder, layer in layers.items():
        if not os.path.exists(f"{folder}/seal"):
            write_atomically(f"{folder}/seal", _fingerprint(folder, layer))


def flush(folder: str) -> None:
    descriptor = os.open(folder, FOLDER)
    try:
        checked("syncfs", libc.syncfs(descriptor))
    finally:
        os.close(descriptor)


def intact(layers: dict[str, Layer], must_be_sealed: bool) -> bool:
    try:
        for folder, layer in layers.items():
            os.stat(f"{folder}/tree")
            if must_be_sealed or os.path.exists(f"{folder}/seal"):
                with open(f"{folder}/seal", "rb") as file:
                    if file.read() != _fingerprint(folder, layer):
                        return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _fingerprint(folder: str, layer: Layer) -> bytes:
    """Owners are left out, as they read differently once a user's subordinate ids change."""
    digest = blake2b(digest_size=32)
    top = os.open(f"{folder}/tree", FOLDER)
    try:
        for entry in walk([top]):
            digest.update(b"\n" if entry is None else _facts(entry))
            if entry and entry.kind == stat.S_IFREG and layer.size <= _SMALL:
                _add_content(entry, digest)
    finally:
        os.close(top)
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
    file = entry.open()
    try:
        for start, length in extents(file, entry.status.st_size):
            for offset in range(start - start % _BLOCK, start + length, _BLOCK):
                if block := os.pread(file, _BLOCK, offset).rstrip(b"\0"):
                    digest.update(b"%d %d " % (offset, len(block)) + block)
    finally:
        os.close(file)
