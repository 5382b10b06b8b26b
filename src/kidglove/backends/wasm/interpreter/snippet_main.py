"""Python's command line, inside WebAssembly.

This is imported once, when the component is built. Each command starts from the memory that the import left.
"""

import atexit
import builtins
import contextlib
import gc
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import json
import linecache
import os
import runpy
import sys
import traceback
import types
from typing import Any, NoReturn

import wit_world  # type: ignore[import-not-found]  # componentize-py makes it from snippet.wit

OUT_OF_MEMORY = 256
USAGE = 2
# These are ready at once. The rest of the library is compiled when a command imports it.
READY = """argparse array ast base64 bisect calendar collections copy csv dataclasses datetime decimal difflib enum
fractions functools glob hashlib heapq io itertools logging math operator pathlib pickle pprint random re shutil
statistics string struct tempfile textwrap time typing unicodedata unittest"""
LEFT_OUT = {"test", "tests", "idlelib", "tkinter", "turtledemo", "ensurepip", "venv", "pydoc_data", "site-packages"}


class Library(importlib.abc.Loader):
    """The standard library's files are there only during the build, so their text is kept in memory."""

    def __init__(self, top: str) -> None:
        self.sources: dict[str, tuple[str, bytes]] = {}
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = set(subfolders) - LEFT_OUT
            for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
                name = path[len(top) + 1 : -len(".py")].removesuffix("/__init__").replace("/", ".")
                with open(path, "rb") as file:
                    self.sources[name] = path, file.read()

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        path = self.sources[name][0]
        return importlib.machinery.ModuleSpec(name, self, origin=path, is_package=path.endswith("/__init__.py"))

    def exec_module(self, module: types.ModuleType) -> None:
        module.__file__ = self.sources[module.__name__][0]
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> types.CodeType:
        path, source = self.sources[name]
        return compile(source, path, "exec", dont_inherit=True)

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(self.sources[name][1])


class WholeWrites(io.BufferedWriter):
    """WASI takes only a part of a long write, and the text layer would drop the rest."""

    def write(self, data: Any) -> int:
        size = super().write(data)
        self.flush()
        return size


def by_lines(stream: Any) -> io.TextIOWrapper:
    errors = stream.errors
    return io.TextIOWrapper(WholeWrites(stream.detach()), "utf-8", errors, line_buffering=True)


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def run(self, request: str) -> int:
        folder, count, *rest = request.split("\0")
        arguments = rest[: int(count)]
        os.environ.update(variable.partition("=")[::2] for variable in rest[int(count) :])
        os.chdir(folder)
        sys.path[:] = ["", *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
        status = status_of(arguments)
        atexit._run_exitfuncs()
        # Files that were left open are written out as their last reference goes.
        vars(sys.modules["__main__"]).clear()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        return status


def status_of(arguments: list[str]) -> int:
    try:
        start(arguments)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        with contextlib.suppress(MemoryError):
            traceback.print_exception(type(error), error, frames)
        return 1 + OUT_OF_MEMORY * isinstance(error, MemoryError)
    return 0


def start(arguments: list[str]) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    while arguments and arguments[0] in ("-u", "-B", "-S", "-s"):
        if arguments.pop(0) == "-u" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(write_through=True)
    source: Any
    match arguments:
        case ["-V" | "--version", *_]:
            print("Python", sys.version.split()[0])
            return
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
            return
        case ["-c", source, *rest]:
            name, sys.argv = "<string>", ["-c", *rest]
            linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        case [] | ["-", *_]:
            name, sys.argv, source = "<stdin>", arguments or [""], sys.stdin.buffer.read()
        case [option, *_] if option.startswith("-"):
            refuse(f"{option!r} cannot be used like this: write -c CODE, -m MODULE, a script, or - for standard input")
        case [name, *_]:
            sys.argv, sys.path[0], main.__file__ = arguments, os.path.dirname(os.path.abspath(name)), name
            try:
                with open(name, "rb") as script:
                    source = script.read()
            except OSError as error:
                refuse(f"can't open file {name!r}: {error.strerror}")
    exec(compile(source, name, "exec", dont_inherit=True), vars(main))


def refuse(why: str) -> NoReturn:
    print(f"python: {why}", file=sys.stderr)
    sys.exit(USAGE)


for ready in READY.split():
    importlib.import_module(ready)
sys.meta_path.append(Library(os.path.dirname(os.path.dirname(json.__file__))))
sys.dont_write_bytecode = True
for stream_name in ("stdout", "stderr"):
    vars(sys)[stream_name] = vars(sys)[f"__{stream_name}__"] = by_lines(vars(sys)[stream_name])
sys.path_importer_cache.clear()
os.environ.clear()
gc.freeze()  # A collection would copy every page that a command shares with this image.
