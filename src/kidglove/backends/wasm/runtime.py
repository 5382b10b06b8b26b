"""wasmtime's settings, and compiling and loading with them."""

from __future__ import annotations

import os

import wasmtime
from wasmtime import component

from kidglove.backends.wasm import cache
from kidglove.policy.paths import write_atomically

_STACK = 2 << 20  # CPython's parser recurses deeply


def _engine(*, parallel: bool) -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.wasm_threads = False  # The cap on memory would not hold for a shared one.
    config.max_wasm_stack = _STACK
    config.native_unwind_info = False  # Nothing here reads it, and registering it is slow.
    config.parallel_compilation = parallel
    return wasmtime.Engine(config)


def precompile(source: str, target: str) -> None:
    write_atomically(target, bytes(component.Component.from_file(_engine(parallel=True), source).serialize()))


class Runtime:
    """It starts no thread until a program runs, so a process that holds one can still fork."""

    def __init__(self) -> None:
        self.engine = _engine(parallel=False)
        self.modules = wasmtime.Linker(self.engine)
        self.modules.define_wasi()
        self.components = component.Linker(self.engine)
        self.components.add_wasip2()
        self._pythons: dict[str, component.Component] = {}
        self.descriptors: list[int] = []  # wasmtime maps each instance's memory from these

    def python(self, path: str) -> component.Component | None:
        """None if it is not built yet, or was built for another processor."""
        if path not in self._pythons:
            try:
                self._pythons = {path: component.Component.deserialize_file(self.engine, path)}
            except wasmtime.WasmtimeError:
                return None
            real, opened = os.path.realpath(path), os.listdir("/proc/self/fd")
            self.descriptors = [int(each) for each in opened if os.path.realpath(f"/proc/self/fd/{each}") == real]
        return self._pythons[path]

    def module(self, code: bytes, cached: str) -> wasmtime.Module:
        """`code` is validated, and so may come from a sandbox."""
        try:
            return wasmtime.Module.deserialize_file(self.engine, cached)
        except wasmtime.WasmtimeError:
            compiled = wasmtime.Module(self.engine, code)
        cache.keep(cached, bytes(compiled.serialize()))
        return compiled
