"""A shorter way to this package's compiled modules, for the processes that are kidglove's own.

Python's general search takes longer than most of these modules do to run. This finds the same file and makes the same
check that it is up to date. Whatever is unusual, from a package to a missing or stale file, is left to Python.
"""

from __future__ import annotations

import marshal
import os
import sys
from _frozen_importlib import ModuleSpec  # as in importlib, which is slow to import
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType

_ENDING = f".{sys.implementation.cache_tag}.pyc"


def take_shortcut() -> None:
    if not (sys.flags.optimize or sys.pycache_prefix):  # Each has its compiled files elsewhere.
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, folders: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if not (folders and name.startswith("kidglove.")):
            return None
        stem = name.rpartition(".")[2]
        source, compiled = f"{folders[0]}/{stem}.py", f"{folders[0]}/__pycache__/{stem}{_ENDING}"
        try:
            code = _current_code(source, compiled)
        except OSError:
            return None
        if code is None:
            return None
        spec = ModuleSpec(name, _Loader(name, source, code), origin=source)
        spec.has_location, spec.cached = True, compiled
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: str, code: CodeType) -> None:
        self.name, self.path, self._code = name, source, [code]

    def get_code(self, fullname: str) -> CodeType | None:
        return self._code.pop() if self._code else super().get_code(fullname)


def _current_code(source: str, compiled: str) -> CodeType | None:
    """The header is PEP 552's: the interpreter's mark, no flags, and the source's time and size in 32 bits each."""
    status = os.stat(source)
    file = os.open(compiled, os.O_RDONLY)
    try:
        content = os.read(file, os.fstat(file).st_size)
    finally:
        os.close(file)
    header = MAGIC_NUMBER + (int(status.st_mtime) % 2**32 << 32 | status.st_size << 64).to_bytes(12, "little")
    return marshal.loads(content[len(header) :]) if content.startswith(header) else None
