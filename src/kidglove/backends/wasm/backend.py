"""The client's side of the `wasm` back end. It never loads wasmtime itself."""

from __future__ import annotations

import os
import sys
from contextlib import closing

from kidglove.backends import base, enforcement
from kidglove.backends.base import Backend, Layout
from kidglove.backends.launch import Served
from kidglove.backends.wasm import cache, python
from kidglove.backends.wasm.settings import Settings
from kidglove.core import helpers, operations, wire
from kidglove.core.helpers import Child
from kidglove.core.linux import landlock
from kidglove.core.monitor import Monitor
from kidglove.core.protocol import LIMITS
from kidglove.core.wire import record as op
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.paths import config_folder, is_within, state_folder
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.backends.base import Instance, Spec
    from kidglove.host.sessions import Session
    from kidglove.host.shares import Share
    from kidglove.policy.model import Policy

_INSTALL = 'run `pip install ".[wasm]"` in a clone of kidglove'
_MAIN = "from kidglove.backends.wasm.spawner import main; main()"
# wasmtime caps each program's memory. The watchdog holds all of them together, with this much for wasmtime itself.
_RUNTIME_MEMORY = 256 << 20

fork_server = Child(lambda: (python.command(_MAIN), helpers.least_environment()))


class Wasm(Backend):
    name = "wasm"
    can_protect = has_mounts = False
    enforces = frozenset(("files", "offline", "memory", "cpus", "pids", "disk", "fuel", "grants"))

    def why_unusable(self) -> str | None:
        if sys.platform != "linux":
            return "the wasm back end needs Linux"
        if not (python.package_folder("wasmtime") and python.package_folder("componentize_py")):
            return f"the wasm back end needs wasmtime and componentize-py: {_INSTALL}"
        return None

    def check(self, policy: Policy) -> None:
        super().check(policy)
        if reason := self.why_unusable():
            raise SandboxError(reason)
        for key, paths in (("read", policy.filesystem.read), ("write", policy.filesystem.write)):
            for path in paths:
                if os.path.exists(path) and not os.path.isdir(path):
                    raise PolicyError(
                        f"the wasm back end cannot enforce filesystem.{key} for {printable(path)}, since WASI grants"
                        " only whole folders. Grant a folder, or use the native back end"
                    )

    def lay_out(
        self, workspace: str | None, shares: Sequence[Share], kept_home: str | None, session: Session
    ) -> Layout:
        for share in shares:
            for own in (state_folder(), os.path.realpath(config_folder())):
                if is_within(own, share.source) or is_within(share.source, os.path.dirname(cache.folder())):
                    raise PolicyError(
                        f"the wasm back end cannot hide {printable(own)}, where kidglove keeps compiled code and what"
                        f" you trust. Grant something other than {printable(share.path)}"
                    )
        return base.plain_layout(workspace, kept_home, session, has_settings=False)

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        limits = spec.policy.limits.or_defaults()
        assert limits.memory
        abi, compiled = landlock.abi(), cache.folder()
        settings = Settings(
            folders=_granted(spec),
            links=spec.links,
            cache=compiled,
            toolchain=python.toolchain(),
            python=python.component_path(compiled),
            memory=limits.memory,
            fuel=limits.fuel,
            pids=spec.policy.limits.pids,
            processors=enforcement.budget(limits, {}, None, own_user=False).processors,
            largest_file=spec.largest_file,
            landlock_abi=abi if abi >= landlock.ABI_MOVE else 0,
        )
        instance = _Running(settings.python)
        try:
            instance.start(settings)
        except BaseException:
            instance.close()
            raise
        return instance


class _Running(Served):
    def __init__(self, component: str) -> None:
        super().__init__()
        self._component = component

    def start(self, settings: Settings) -> None:
        control, theirs = wire.pair()
        init, descriptors = Monitor(control), list[int]()
        try:
            with closing(theirs):
                fork_server.send(theirs.fileno())
            wire.send(control, settings.encode())
            answer, descriptors = wire.receive_with(control, 2)
            if not descriptors:
                raise SandboxError(f"the sandbox did not start ({printable(os.fsdecode(answer))})")
            plan = operations.VERSION + op("take", "requests") + op("take", "spawner") + op("take", "hits")
            plan += op("spawner", "spawner", answer) + op("counter", LIMITS.index("memory"), "hits", "hits ")
            plan += op("watchdog", settings.memory + _RUNTIME_MEMORY, 0) + op("serve", "requests")
            init.run(plan, [self._inits_end.fileno(), *descriptors])
        except (ConnectionError, EOFError):
            raise SandboxError(f"the sandbox did not start (wasmtime could not be loaded: {_INSTALL})") from None
        finally:
            self._inits_end.close()
            init.close(waits=False)
            for descriptor in descriptors:
                os.close(descriptor)

    def prepare(self, argv: Sequence[bytes]) -> None:
        if argv[0] in python.NAMES:
            python.build(self._component)


def _granted(spec: Spec) -> tuple[tuple[str, bool], ...]:
    """The host's toolchains are among the shares too, and are of no use to WebAssembly."""
    layout, files = spec.layout, spec.policy.filesystem
    asked = {os.path.realpath(path) for path in (*files.read, *files.write)}
    folders = {share.source: share.writable for share in spec.shares if share.source in asked}
    folders |= {layout.workspace: spec.policy.sandbox != "read-only", layout.home: True, layout.temp: True}
    for protection in spec.protective_mounts:
        if any(is_within(protection.path, folder) for folder in folders):
            raise PolicyError(f"the wasm back end cannot mask {printable(protection.path)}: grant something narrower")
    return tuple(folders.items())
