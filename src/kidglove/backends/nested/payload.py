"""The guest as a folder that needs nothing around it: this interpreter, its loader and libraries, and our code."""

from __future__ import annotations

import json
import os
import sys
import zlib

from kidglove.backends.launcher import interpreter
from kidglove.errors import SandboxError
from kidglove.host import sessions
from kidglove.policy.places import state_folder
from kidglove.record import Record
from kidglove.text import printable

FOLDER = "/run/kidglove/guest"  # where a sandbox has it
MAIN = "kidglove.guest.nested"
_FORMAT = 1
_LISTING = "listing.json"

# Run by a fresh interpreter, so that it lists what the guest loads and nothing else.
_SURVEY = """
import sys
sys.path.append(sys.argv[1])
for name in sys.argv[2:]:
    __import__(name)
modules = {name: getattr(module, "__spec__", None) for name, module in sys.modules.items()}
files = {name: spec.origin for name, spec in modules.items() if spec and spec.has_location and spec.name == name}
mapped = {line.split(None, 5)[5].rstrip() for line in open("/proc/self/maps") if " r-xp " in line and "/" in line}
import json
print(json.dumps([files, sorted(mapped)]))
"""


class Payload(Record):
    folder: str  # on the host
    loader: str
    libraries: tuple[str, ...]

    def argv(self, code: str = f"from {MAIN} import main; main()") -> tuple[str, ...]:
        loader = (f"{FOLDER}/{self.loader}",) if self.loader else ()
        return *loader, f"{FOLDER}/python", "-S", "-P", "-X", "utf8", "-c", code

    def environment(self) -> dict[str, str]:
        return {
            # Loaded by path, no library is searched for in folders that an image or a command fills.
            "LD_PRELOAD": ":".join(f"{FOLDER}/{name}" for name in self.libraries),
            "LC_ALL": "C",
            "PYTHONHOME": FOLDER,
            "PYTHONPATH": f"{FOLDER}/modules.zip:{FOLDER}",
        }


_known: dict[tuple[str, ...], Payload] = {}


def payload(*further_modules: str) -> Payload:
    """Built once for each interpreter and each state of our code."""
    modules = (MAIN, "zipimport", *further_modules)
    if modules not in _known or not os.path.isdir(_known[modules].folder):
        folder = f"{state_folder()}/guests/{_FORMAT}-{_stamp(modules)}"
        if not os.path.isdir(folder):
            _build(folder, modules)
        with open(f"{folder}/{_LISTING}") as file:
            loader, libraries = json.load(file)
        _known[modules] = Payload(folder, loader, tuple(libraries))
    return _known[modules]


def _stamp(modules: tuple[str, ...]) -> str:
    package = f"{interpreter.PACKAGE_PARENT}/kidglove"
    sources = [each.path for part in ("guest", "linux") for each in os.scandir(f"{package}/{part}") if each.is_file()]
    statuses = {path: os.stat(path) for path in (sys.executable, f"{package}/version.py", *sorted(sources))}
    described = repr([modules, *((path, each.st_size, each.st_mtime_ns) for path, each in statuses.items())]).encode()
    return f"{zlib.crc32(described):08x}{zlib.adler32(described):08x}"


def _build(folder: str, modules: tuple[str, ...]) -> None:
    import shutil
    import subprocess
    import tempfile

    argv = [sys.executable, "-S", "-P", "-X", "utf8", "-c", _SURVEY, interpreter.PACKAGE_PARENT, *modules]
    survey = subprocess.run(argv, env=interpreter.least_environment(), capture_output=True, text=True)
    if survey.returncode:
        raise SandboxError(f"the guest could not be prepared: {printable(survey.stderr[-300:])}")
    files, mapped = json.loads(survey.stdout)
    program = os.path.realpath(sys.executable)
    extensions = {os.path.realpath(path) for path in files.values() if not path.endswith((".py", ".pyc"))}
    libraries = [os.path.basename(path) for path in mapped if path != program and path not in extensions]
    loader = next((name for name in libraries if name.startswith("ld-")), "")

    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
    try:
        for path in mapped:
            shutil.copyfile(path, f"{draft}/{'python' if path == program else os.path.basename(path)}")
        _write_modules(f"{draft}/modules.zip", {name: path for name, path in files.items() if path.endswith(".py")})
        with open(f"{draft}/{_LISTING}", "w") as file:
            json.dump([loader, [name for name in libraries if name != loader]], file)
        for name in (*os.listdir(draft), "."):
            os.chmod(f"{draft}/{name}", 0o755)
        os.rename(draft, folder)
    except OSError:
        if not os.path.isdir(folder):  # If it is, another process was quicker.
            raise
    finally:
        sessions.remove_tree(draft)


def _write_modules(path: str, sources: dict[str, str]) -> None:
    """One file of compiled code, since each system call is dear where the guest runs."""
    import importlib.util
    import marshal
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:
        for name, source in sources.items():
            entry = name.replace(".", "/") + "/__init__" * source.endswith("/__init__.py")
            with open(source, "rb") as file:
                code = compile(file.read(), f"{entry}.py", "exec", dont_inherit=True)
            archive.writestr(f"{entry}.pyc", importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
