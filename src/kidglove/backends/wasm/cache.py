"""Compiled modules on disk.

Loading one runs whatever machine code it holds, unchecked. So they lie in the state folder, which no sandbox is given,
under the hash of what was compiled, and nothing else is ever loaded that way.
"""

from __future__ import annotations

import os
from _blake2 import blake2b

from kidglove.policy.paths import state_folder, write_atomically

_FORMAT = "1"
_MOST_BYTES = 1 << 30
_MODULE = ".module"


def folder() -> str:
    return state_folder("wasm", _FORMAT)


def digest(*parts: bytes) -> str:
    summed = blake2b(digest_size=32)
    for part in parts:
        summed.update(len(part).to_bytes(8, "little"))
        summed.update(part)
    return summed.hexdigest()


def module_path(cache: str, engine: str, module: bytes) -> str:
    return f"{cache}/{digest(engine.encode(), module)}{_MODULE}"


def keep(path: str, compiled: bytes) -> None:
    """A full disk costs only the time to compile it again."""
    try:
        write_atomically(path, compiled)
        _drop_oldest(os.path.dirname(path))
    except OSError:
        pass


def _drop_oldest(cache: str) -> None:
    with os.scandir(cache) as entries:
        modules = [entry for entry in entries if entry.name.endswith(_MODULE)]
    room = _MOST_BYTES
    for entry in sorted(modules, key=lambda entry: -entry.stat().st_mtime):
        room -= entry.stat().st_size
        if room < 0:
            os.unlink(entry.path)
