"""The owner's side of the `wasm` back end. It never loads wasmtime itself."""

from __future__ import annotations

import os
import sys

from kidglove.backends import enforcement, scratch
from kidglove.backends.base import Backend, Layout
from kidglove.backends.launcher.door import Supervised
from kidglove.backends.wasm import cache, python
from kidglove.backends.wasm.plan import Plan
from kidglove.core import helpers, wire
from kidglove.core.helpers import Child
from kidglove.core.linux import landlock
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.paths import is_within
from kidglove.policy.places import config_folder, state_folder
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.backends.base import Instance, Spec
    from kidglove.core.posix import socket
    from kidglove.host.sessions import Session
    from kidglove.host.shares import Share
    from kidglove.policy.model import Policy

_INSTALL = 'run `pip install ".[wasm]"` in a clone of kidglove'
_MAIN = "from kidglove.backends.wasm.supervisor import main; main()"

zygote = Child(lambda: (python.command(_MAIN), helpers.least_environment()))


class Wasm(Backend):
    name = "wasm"
    can_protect = False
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
        return scratch.lay_out(workspace, kept_home, session, has_settings=False)

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        limits = spec.policy.limits.or_defaults()
        assert limits.memory
        abi, compiled = landlock.abi(), cache.folder()
        plan = Plan(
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
        ours, theirs = wire.pair()
        instance = _Running(ours, plan.python)
        try:
            try:
                zygote.send(theirs.fileno())
            finally:
                theirs.close()
            instance.start(plan.encode(), lambda: f"wasmtime could not be loaded: {_INSTALL}")
        except BaseException:
            instance.close()
            raise
        return instance


class _Running(Supervised):
    def __init__(self, door: socket.socket, component: str) -> None:
        super().__init__(door)
        self._component = component

    def prepare(self, argv: Sequence[bytes]) -> None:
        if argv[0] in python.NAMES:
            python.build(self._component)


def _granted(spec: Spec) -> tuple[tuple[str, bool], ...]:
    """The host's toolchains are among the shares too, and are of no use to WebAssembly."""
    layout, files = spec.layout, spec.policy.filesystem
    asked = {os.path.realpath(path) for path in (*files.read, *files.write)}
    folders = {share.source: share.writable for share in spec.shares if share.source in asked}
    folders |= {layout.workspace: spec.policy.sandbox != "read-only", layout.home: True, layout.temp: True}
    for cover in spec.protective_mounts:
        if any(is_within(cover.path, folder) for folder in folders):
            raise PolicyError(f"the wasm back end cannot mask {printable(cover.path)}: grant something narrower")
    return tuple(folders.items())
