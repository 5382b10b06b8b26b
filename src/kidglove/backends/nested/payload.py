"""The guest as a folder that needs nothing around it: this interpreter, its loader and libraries, and our code."""

from __future__ import annotations

import json
import os
import sys

from kidglove.backends.nested import bundled, shelf
from kidglove.core import helpers
from kidglove.errors import SandboxError
from kidglove.record import Record
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

FOLDER = "/run/kidglove/guest"  # where a sandbox has it
MAIN = "kidglove.guest.nested"

# Run by a fresh interpreter, so that it lists what the guest loads and nothing else.
_SURVEY = """
import sys
early = list(sys.modules)
sys.path.append(sys.argv[1])
for name in sys.argv[2:]:
    __import__(name)
modules = {name: getattr(module, "__spec__", None) for name, module in sys.modules.items()}
files = {name: spec.origin for name, spec in modules.items() if spec and spec.has_location and spec.name == name}
mapped = {line.split(None, 5)[5].rstrip() for line in open("/proc/self/maps") if " r-xp " in line and "/" in line}
import json
print(json.dumps([files, early, sorted(mapped)]))
"""


class Payload(Record):
    folder: str  # on the host
    loader: str
    libraries: tuple[str, ...]

    def argv(self, module: str = MAIN) -> tuple[str, ...]:
        """Calls that module's `main`. The last word is the code."""
        return self.interpreter(f"import bundled; bundled.run('{module}')")

    def interpreter(self, code: str) -> tuple[str, ...]:
        loader = (f"{FOLDER}/{self.loader}",) if self.loader else ()
        return *loader, f"{FOLDER}/python", "-S", "-P", "-X", "utf8", "-c", code

    def environment(self) -> dict[str, str]:
        return {
            # Loaded by path, no library is searched for in folders that an image or a command fills.
            "LD_PRELOAD": ":".join(f"{FOLDER}/{name}" for name in self.libraries),
            "LC_ALL": "C",
            "PYTHONHOME": FOLDER,
            "PYTHONPATH": f"{FOLDER}/modules.zip",
        }


_known: dict[tuple[str, ...], Payload] = {}


def payload(*further_modules: str) -> Payload:
    """Built once for each interpreter, and again when any file that went into it has changed."""
    modules = (MAIN, "zipimport", *further_modules)
    if modules not in _known or not os.path.isdir(_known[modules].folder):
        family = shelf.digest(modules, os.path.realpath(sys.executable), helpers.PACKAGE_PARENT)
        with shelf.locked():
            folder, (loader, libraries) = shelf.find(family) or _build(family, modules)
            shelf.hold(folder)
        _known[modules] = Payload(os.path.realpath(folder), loader, tuple(libraries))
    return _known[modules]


def _build(family: str, modules: tuple[str, ...]) -> tuple[str, Any]:
    import marshal
    import shutil
    import subprocess

    argv = [sys.executable, "-S", "-P", "-X", "utf8", "-c", _SURVEY, helpers.PACKAGE_PARENT, *modules]
    survey = subprocess.run(argv, env=helpers.least_environment(), capture_output=True, text=True)
    if survey.returncode:
        raise SandboxError(f"the guest could not be prepared: {printable(survey.stderr[-300:])}")
    files, early, mapped = json.loads(survey.stdout)
    program = os.path.realpath(sys.executable)
    sources = {name: path for name, path in files.items() if path.endswith(".py")}
    extensions = {name: os.path.realpath(path) for name, path in files.items() if not path.endswith((".py", ".pyc"))}
    libraries = [os.path.basename(path) for path in mapped if path not in (program, *extensions.values())]
    loader = next((name for name in libraries if name.startswith("ld-")), "")

    def fill(folder: str) -> None:
        for path in mapped:
            shutil.copyfile(path, f"{folder}/{'python' if path == program else os.path.basename(path)}")
        code = {name: _compiled(name, path) for name, path in sources.items()}
        first = [code.pop(name) for name in early if name in code]
        _write_archive(f"{folder}/modules.zip", [*first, _compiled("bundled", bundled.__file__)])
        with open(f"{folder}/{bundled.FILE}", "wb") as file:
            marshal.dump(code | {name: os.path.basename(path) for name, path in extensions.items()}, file)
        for name in (*os.listdir(folder), "."):
            os.chmod(f"{folder}/{name}", 0o755)

    facts = loader, [name for name in libraries if name != loader]
    try:
        return shelf.add(family, [*mapped, *sources.values(), __file__, bundled.__file__], fill, facts), facts
    except OSError as error:
        raise SandboxError(f"the guest could not be prepared: {printable(str(error))}") from None


def _compiled(name: str, source: str) -> CodeType:
    entry = name.replace(".", "/") + "/__init__" * source.endswith("/__init__.py")
    with open(source, "rb") as file:
        return compile(file.read(), f"{entry}.py", "exec", dont_inherit=True)


def _write_archive(path: str, modules: list[CodeType]) -> None:
    """For what is imported before `bundled` has taken over."""
    import importlib.util
    import marshal
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:
        for code in modules:
            archive.writestr(f"{code.co_filename}c", importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
