"""Finding a Python with IPython's kernel in a sandbox, or copying this one's in. Nothing is downloaded or mounted.

Only the extra's own packages are copied, so the rest of this environment stays out of the sandbox's sight.
"""

import importlib.util
import io
import os
import re
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from kidglove.errors import SandboxError
from kidglove.record import Record
from kidglove.sandbox.process import Process
from kidglove.text import printable

Start = Callable[[list[str]], Process]

GUEST = "kidglove_guest"  # the name of the package `guest` inside
_PACKAGES = ("ipykernel", "matplotlib", "numpy", "pandas")
_UNUSED_PACKAGES = {"debugpy", "jedi"}  # for a debugger and for completion
_UNUSED_FOLDERS = {"..", "tests", "test", "idlelib", "site-packages", "dist-packages", "ensurepip", "lib2to3"}
_UNUSED_FILES = (".pyi", ".a", ".opt-1.pyc", ".opt-2.pyc", "direct_url.json", "sitecustomize.py")
_VERSION = f"python{sysconfig.get_python_version()}"
_PATIENCE = 300.0
_LAST_OF_OUTPUT = 500
_PIECE = 1 << 16

# It takes the folder for copies, the binary interface of this Python, and the programs to try.
_PROBE = """
folder=${1:-${TMPDIR:-/tmp}/.kidglove-interpreter} abi=$2; shift 2
echo "$folder"
for python; do
  "$python" -c 'import sys, importlib.util as u; sys.path.remove("")
sys.exit(sys.version_info < (3, 10) or not all(map(u.find_spec, ("ipykernel", "matplotlib", "pandas"))))' 2>/dev/null &&
    { echo "ready $python"; exit; }
done
[ -e "$folder/whole" ] && echo copied
for python; do
  [ "$("$python" -Ic 'import sysconfig; print(sysconfig.get_config_var("SOABI"))' 2>/dev/null)" = "$abi" ] &&
    { echo "fits $python"; exit; }
done
exit 0
"""
_UNPACK = 'mkdir -p "$1" && tar -xf - -C "$1" && : > "$1/whole"'
_WRAPPER = '#!/bin/sh\nexport LD_LIBRARY_PATH="${0%/*}/python/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n'
# What a person installs for themselves comes before the copies, and those come before the system's.
_PATH = """import site, sys
sys.path[:] = [each for each in sys.path if each]
if {packages!r}:
    at = next((n for n, each in enumerate(sys.path) if each.endswith("-packages")), len(sys.path))
    sys.path[at:at] = [site.getusersitepackages(), {packages!r}]
"""


class Installation(Record):
    python: str
    packages: str = ""  # the folder of the copies, if they are needed

    def argv(self, code: str) -> list[str]:
        return [self.python, "-c", _PATH.format(packages=self.packages) + code]


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _PACKAGES))


def guest_sources() -> dict[str, str]:
    return {path.stem: path.read_text() for path in Path(__file__).with_name("guest").glob("*.py")}


def install(start: Start, folder: str = "") -> Installation:
    """The sandbox's own `python3` comes first, as it has the project's packages. Copies go to `folder`, or $TMPDIR."""
    candidates = ["python3", sys.executable, _VERSION, os.path.realpath(sys.executable)]
    with start(["sh", "-c", _PROBE, "sh", folder, sysconfig.get_config_var("SOABI"), *candidates]) as probe:
        found = _finished(probe, "cannot look for Python, which takes `sh`").split("\n")
    for python in candidates:
        if f"ready {python}" in found:
            return Installation(python)
    if not is_installed():
        raise SandboxError("run_code needs IPython's kernel: pip install 'kidglove[interpreter]'")
    folder = folder or found[0]
    fitting = next((python for python in candidates if f"fits {python}" in found), None)
    if "copied" not in found:
        _copy(start, folder, with_python=fitting is None)
    return Installation(fitting or f"{folder}/python3", f"{folder}/packages")


def _copy(start: Start, folder: str, *, with_python: bool) -> None:
    with start(["sh", "-c", _UNPACK, "sh", folder]) as tar:
        # If tar has ended, its result says why.
        with suppress(BrokenPipeError), tarfile.open(None, "w|", cast(Any, tar), _PIECE) as archive:
            for source, name in (*_package_files(), *(_python_files() if with_python else ())):
                with suppress(FileNotFoundError), open(source, "rb") as file:
                    status = os.fstat(file.fileno())
                    archive.addfile(_entry(name, status.st_size, status.st_mode, status.st_mtime), file)
            if with_python:
                script = f'{_WRAPPER}exec "${{0%/*}}/python/bin/{_VERSION}" "$@"\n'.encode()
                archive.addfile(_entry("python3", len(script), 0o755, 0), io.BytesIO(script))
        tar.close_stdin()
        _finished(tar, "cannot copy IPython's kernel into the sandbox, which takes `tar` and about 250 MB")


def _entry(name: str, size: int, mode: int, modified: float) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.mtime = size, 0o755 if mode & 0o100 else 0o644, int(modified)
    return entry


def _finished(process: Process, problem: str) -> str:
    try:
        result = process.wait(_PATIENCE)
    except TimeoutError:
        raise SandboxError(f"{problem}: it did not finish") from None
    if result.exit_code:
        said = " ".join([result.stderr.strip()[-_LAST_OF_OUTPUT:], *map(str, result.denials)])
        raise SandboxError(f"{problem}: {printable(said)}")
    return result.stdout


def _package_files() -> Iterator[tuple[str, str]]:
    pending, seen = list(_PACKAGES), set(_UNUSED_PACKAGES)
    while pending:
        if (name := re.sub(r"[-_.]+", "-", pending.pop()).lower()) in seen:
            continue
        seen.add(name)
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue  # It is for another platform.
        needs = (each for each in package.requires or () if not re.search(r"\bextra\s*==", each))
        pending += [re.split(r"[^\w.-]", each)[0] for each in needs]
        for path in package.files or ():
            if _is_used(path.parts):
                yield str(package.locate_file(path)), f"packages/{path}"


def _python_files() -> Iterator[tuple[str, str]]:
    yield os.path.realpath(sys.executable), f"python/bin/{_VERSION}"
    if sysconfig.get_config_var("Py_ENABLE_SHARED"):
        library = sysconfig.get_config_var("INSTSONAME")
        yield f"{sysconfig.get_config_var('LIBDIR')}/{library}", f"python/lib/{library}"
    top = sysconfig.get_path("stdlib")
    for folder, folders, names in os.walk(top):
        folders[:] = set(folders) - _UNUSED_FOLDERS
        for name in names:
            if _is_used((name,)):
                yield f"{folder}/{name}", f"python/{sys.platlibdir}/{_VERSION}{folder.removeprefix(top)}/{name}"


def _is_used(parts: tuple[str, ...]) -> bool:
    return _UNUSED_FOLDERS.isdisjoint(parts[:-1]) and not parts[-1].endswith(_UNUSED_FILES)
