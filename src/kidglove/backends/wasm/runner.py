"""One command, in a process of its own that has the command's streams as its standard ones."""

from __future__ import annotations

import errno
import os
import resource
import stat
from typing import TYPE_CHECKING

import wasmtime

from kidglove.backends.wasm import cache, python
from kidglove.core.linux import landlock
from kidglove.core.posix import signal
from kidglove.text import printable

if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.backends.wasm.folders import Folders
    from kidglove.backends.wasm.runtime import Runtime
    from kidglove.backends.wasm.settings import Settings

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_TRAPPED, _OUT_OF_FUEL = 128 + signal.SIGABRT, 128 + signal.SIGXCPU
_OUT_OF_MEMORY = 256  # in what the component returns
_ENDLESS_FUEL = (1 << 63) - 1
_LARGEST_MODULE = 256 << 20
_MOST_TABLES, _LARGEST_TABLE = 16, 1 << 20
_MAGIC, _MODULE_VERSION = b"\0asm", b"\1\0\0\0"
_LONGEST_REASON = 300
_WHAT_RUNS = "the wasm back end runs only `python` and WASI modules, given as a list of arguments or after --"


class Unrunnable(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class Runner:
    def __init__(
        self, settings: Settings, runtime: Runtime, folders: Folders, note_memory_hit: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._runtime = runtime
        self._folders = folders
        self._note_memory_hit = note_memory_hit

    def run(self, argv: list[bytes], env: dict[bytes, bytes]) -> int:
        """Returns the exit status."""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            arguments = [word.decode() for word in argv]
            variables = [(name.decode(errors="replace"), text.decode(errors="replace")) for name, text in env.items()]
            return (self._python if argv[0] in python.NAMES else self._module)(arguments, variables)
        except wasmtime.ExitTrap as leaving:
            return leaving.code
        except UnicodeError:
            status, reason = _NOT_EXECUTABLE, "WASI takes only UTF-8 in arguments and the names of folders"
        except Unrunnable as error:
            status, reason = error.status, error.reason
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            status, reason = self._explain(_root_cause(error))
        os.write(2, f"kidglove: {printable(os.fsdecode(argv[0]))}: {printable(reason)}\n".encode())
        return status

    def _explain(self, cause: str) -> tuple[int, str]:
        if "all fuel consumed" in cause:
            return (
                _OUT_OF_FUEL,
                f"it used up its {self._settings.fuel:,} units of fuel. To allow more: `fuel` in [limits]",
            )
        if "exceeds memory limits" in cause:
            self._note_memory_hit()
        return _TRAPPED, cause

    def _python(self, arguments: list[str], variables: list[tuple[str, str]]) -> int:
        component = self._runtime.python(self._settings.python)
        if component is None:
            raise Unrunnable(
                _NOT_EXECUTABLE, f"its build cannot be loaded: remove {self._settings.python} for a new one"
            )
        request = (os.getcwd(), str(len(arguments) - 1), *arguments[1:], *map("=".join, variables))
        store = self._kept = self._store(self._wasi())  # The process ends sooner than wasmtime would free it.
        store.set_limits(memory_size=self._settings.memory)
        self._confine()
        run = self._runtime.components.instantiate(store, component).get_func(store, "run")
        assert run
        outcome: int = run(store, "\0".join(request))
        if outcome & _OUT_OF_MEMORY:
            self._note_memory_hit()
        return outcome & 0xFF

    def _module(self, arguments: list[str], variables: list[tuple[str, str]]) -> int:
        code = self._read(arguments[0])
        try:
            module = self._runtime.module(code, cache.module_path(self._settings.cache, self._settings.toolchain, code))
            linked = self._runtime.modules.instantiate_pre(module)
        except wasmtime.WasmtimeError as error:
            raise Unrunnable(_NOT_EXECUTABLE, f"it is no valid WASI module ({_root_cause(error)})") from None
        wasi = self._wasi()
        wasi.argv, wasi.env = arguments, variables
        here = self._folders.folder_at(os.getcwd())  # WASI has no current folder, but its libraries look for ".".
        wasi.preopen_dir(f"/proc/self/fd/{here.handle}", ".", here.writable)
        store = self._store(wasi)
        # The cap is on each memory and each table, so their number is capped too.
        store.set_limits(self._settings.memory, _LARGEST_TABLE, instances=1, tables=_MOST_TABLES, memories=1)
        self._confine()
        start = linked.instantiate(store).exports(store).get("_start")
        if not isinstance(start, wasmtime.Func) or start.type(store).params:
            raise Unrunnable(_NOT_EXECUTABLE, "it exports no _start function: build it as a WASI command")
        start(store)
        return 0

    def _read(self, name: str) -> bytes:
        try:
            descriptor = self._folders.open(name.encode(), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if error.errno == errno.ENOENT:
                raise Unrunnable(_NOT_FOUND, f"not found in a granted folder: {_WHAT_RUNS}") from None
            raise Unrunnable(_NOT_EXECUTABLE, str(error.strerror)) from None
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_MODULE:
            raise Unrunnable(_NOT_EXECUTABLE, f"a module is a regular file of at most {_LARGEST_MODULE >> 20} MiB")
        with open(descriptor, "rb") as file:
            code = file.read(status.st_size)
        if not code.startswith(_MAGIC):
            raise Unrunnable(_NOT_EXECUTABLE, f"it is not WebAssembly: {_WHAT_RUNS}")
        if not code.startswith(_MAGIC + _MODULE_VERSION):
            raise Unrunnable(_NOT_EXECUTABLE, "it is not a core module: build it for wasm32-wasip1")
        return code

    def _wasi(self) -> wasmtime.WasiConfig:
        """wasmtime gives no network unless asked to."""
        wasi = wasmtime.WasiConfig()
        wasi.inherit_stdin()
        wasi.inherit_stdout()
        wasi.inherit_stderr()
        for folder in self._folders.all:
            wasi.preopen_dir(f"/proc/self/fd/{folder.handle}", folder.path, folder.writable)
        return wasi

    def _store(self, wasi: wasmtime.WasiConfig) -> wasmtime.Store:
        store = wasmtime.Store(self._runtime.engine)
        store.set_wasi(wasi)
        store.set_fuel(self._settings.fuel or _ENDLESS_FUEL)
        return store

    def _confine(self) -> None:
        """Landlock repeats the file rules, so that even a flaw in wasmtime's WASI does not open the cache."""
        limit_file_size(self._settings.largest_file)
        if self._settings.landlock_abi:
            ruleset = landlock.Ruleset(self._settings.landlock_abi)
            for folder in self._folders.all:
                ruleset.allow(folder.handle, landlock.WRITE if folder.writable else landlock.READ)
            ruleset.enforce()


def limit_file_size(most: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if most and (hard == resource.RLIM_INFINITY or most < hard):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))


def _root_cause(error: Exception) -> str:
    lines = str(error).strip("\0 \n").splitlines() or ["it failed"]
    return lines[-1].strip()[:_LONGEST_REASON]
