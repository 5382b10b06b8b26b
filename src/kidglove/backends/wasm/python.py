"""Building CPython as a WebAssembly component, once for each user and version."""

from __future__ import annotations

import fcntl
import functools
import importlib.util
import os
import sys

from kidglove.backends.wasm import cache
from kidglove.core import helpers
from kidglove.errors import SandboxError
from kidglove.text import printable

NAMES = (b"python", b"python3")
_SOURCES = f"{os.path.dirname(os.path.abspath(__file__))}/interpreter"
_TIMEOUT = 900.0
_LONGEST_COMPLAINT = 500


def package_folder(name: str) -> str | None:
    found = importlib.util.find_spec(name)
    return os.path.dirname(found.origin) if found and found.origin else None


def command(code: str, *arguments: str) -> list[str]:
    """An interpreter that can import kidglove and the extra's packages, and nothing from the current folder."""
    packages = {os.path.dirname(each) for each in map(package_folder, ("wasmtime", "componentize_py")) if each}
    path = os.pathsep.join((helpers.PACKAGE_PARENT, *sorted(packages)))
    prelude = f"import sys; sys.path += sys.argv.pop(1).split({os.pathsep!r}); "
    return [sys.executable, "-S", "-P", "-X", "utf8", "-c", prelude + code, path, *arguments]


@functools.cache
def toolchain() -> str:
    """Changes with all that a compiled file depends on, but for the processor, which wasmtime checks on loading."""
    parts = []
    for name in ("wasmtime", "componentize_py"):
        folder = package_folder(name)
        neighbours = sorted(os.listdir(os.path.dirname(folder))) if folder else []
        parts += [each.encode() for each in neighbours if each.startswith(f"{name}-")]  # NAME-VERSION.dist-info
    for name in ("snippet.wit", "snippet_main.py"):
        with open(f"{_SOURCES}/{name}", "rb") as source:
            parts.append(source.read())
    return cache.digest(*parts)


def component_path(folder: str) -> str:
    return f"{folder}/{toolchain()}.python"


def build(path: str) -> None:
    """Unless it is there. Other processes wait for the one that builds."""
    if os.path.exists(path):
        return
    import shutil
    import subprocess
    import tempfile

    folder = os.path.dirname(path)
    with open(f"{folder}/lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(path):
            return
        if os.isatty(2):
            os.write(2, b"kidglove: building Python for WebAssembly. This is done once, in about half a minute\n")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # componentize-py would otherwise look for packages to bundle, and run `pipenv` to find them.
            os.makedirs(f"{scratch}/lib/site-packages")
            env = helpers.least_environment() | {"VIRTUAL_ENV": scratch, "TMPDIR": scratch}
            sources = shutil.copytree(_SOURCES, f"{scratch}/sources")  # It writes beside them.
            os.chmod(sources, 0o700)
            componentize = ("-d", f"{sources}/snippet.wit", "componentize", "-p", sources, "snippet_main")
            for step in (
                command("from componentize_py import script; script()", *componentize, "-o", "python.wasm"),
                command(
                    "from kidglove.backends.wasm.runtime import precompile as p; p(*sys.argv[1:])", "python.wasm", path
                ),
            ):
                try:
                    done = subprocess.run(step, cwd=scratch, env=env, input=b"", capture_output=True, timeout=_TIMEOUT)
                except subprocess.TimeoutExpired:
                    raise SandboxError(f"Python for WebAssembly was not built in {_TIMEOUT:g} s: try again") from None
                if done.returncode:
                    said = printable(done.stderr.decode(errors="replace").strip()[-_LONGEST_COMPLAINT:])
                    raise SandboxError(f"Python for WebAssembly could not be built (status {done.returncode}): {said}")
