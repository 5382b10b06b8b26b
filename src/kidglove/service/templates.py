"""A template, made ready: its setup run once, and a pool of sandboxes that start from the result."""

import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from kidglove.backends.registry import backend_for
from kidglove.errors import KidgloveError, PolicyError
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within
from kidglove.sandbox.local import transfer
from kidglove.sandbox.local.accounts import KnownUser
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.local_pool import MOST_SANDBOXES, Deadline, LocalPool
from kidglove.sandbox.pool_template import Recipe
from kidglove.sandbox.threads import on_thread
from kidglove.service.config import Template
from kidglove.service.furnishing import USER, furnish
from kidglove.service.runner import Launch, TemplateFacts
from kidglove.storage.layers.snapshots import Snapshot

_DEFAULT_MEMORY = "2G"
_LAST_OF_OUTPUT = 2000


class Prepared:
    def __init__(self, template: Template, private_paths: Sequence[str]) -> None:
        """No sandbox may see any of `private_paths`."""
        self._template = template
        self._private_paths = private_paths
        self.snapshot: Snapshot | None = None
        self.pool: LocalPool | None = None
        self.user = USER

    def open(self) -> None:
        try:
            self._open()
        except KidgloveError as error:
            raise PolicyError(f"the template {self._template.name}: {error}") from None

    def _open(self) -> None:
        policy = self._template.policy
        backend = backend_for(policy)
        if not (backend.isolates and {"files", "offline"} <= backend.enforces):
            raise PolicyError(f"the {backend.name} back end would let a sandbox reach the service: choose another")
        if self._template.setup and not backend.has_layers:
            raise PolicyError(f"setup needs snapshots, which the {backend.name} back end lacks")
        if "images" in backend.enforces and not policy.image:
            policy = policy.merge(Policy(image="host"))
        if "memory" in backend.enforces and not policy.limits.memory:
            policy = policy.merge(Policy(limits={"memory": _DEFAULT_MEMORY}))
        with closing(LocalHandle.open(policy=policy)) as handle:
            self._check_view(handle)
            has_users = handle.runtime.has_users
            self.home = furnish(handle, self._template) if policy.image else None
            self._set_up(handle)
            if has_users and (account := handle.runtime.account(USER)):
                self.user = KnownUser(USER)
                self.user.account = account
            if backend.has_layers:
                self.snapshot = handle.snapshot()
        # A snapshot brings the very image that it was taken on.
        self.policy = Policy._of(policy._layer._replace(image=None)) if self.snapshot else policy
        limits = policy.limits.or_defaults()
        self.facts = TemplateFacts(
            backend=backend.name,
            hides_neighbours=backend.can_protect and backend.name != "landlock",
            shares_kernel=backend.kernel != "own",
            has_users=has_users,
            has_snapshots=backend.has_layers,
            # runsc needs several ids.
            keeps_memory="checkpoints" in backend.enforces and (has_users or backend.name != "gvisor"),
            memory=limits.memory or 0,
            cpus=limits.cpus or os.cpu_count() or 1,
            disk=limits.disk or 0,
            pids=limits.pids or 0,
            allowed=policy.network.allow,
        )
        if size := self._template.pool:
            self.pool = LocalPool(Recipe(None, self.policy, self.snapshot, ()), size, MOST_SANDBOXES)

    async def start(self, launch: Launch, snapshot: Snapshot | None) -> LocalHandle:
        own = launch.policy or {}
        limits = {name: value for name, value in (("memory", launch.memory), ("cpus", launch.cpus)) if value}
        limits = own.get("limits", {}) | limits
        if self.pool and not (own or limits or snapshot):
            handle = await self.pool.claim_on_loop(Deadline(None))  # Nothing runs in it yet.
            try:
                if launch.narrowing:
                    await on_thread(partial(handle.runtime.narrow, launch.narrowing))
            except BaseException:
                await on_thread(handle.close)
                raise
            return handle
        # The operator may have lowered the template's limits since this sandbox was paused.
        lower = {name: min(value, getattr(self.facts, name)) for name, value in limits.items()}
        policy = self.policy.merge(Policy(**own | {"limits": lower}))
        start = partial(LocalHandle.open, None, policy, snapshot=snapshot or self.snapshot, narrowing=launch.narrowing)
        return await on_thread(start, LocalHandle.close)

    def _check_view(self, handle: LocalHandle) -> None:
        spec = handle.runtime.context.spec
        shown = [*(each.host_folder for each in spec.overlays if each.host_folder), *spec.policy.filesystem.read]
        for folder in map(os.path.realpath, shown):
            for path in self._private_paths:
                if is_within(os.path.realpath(path), folder):
                    raise PolicyError(f"its sandboxes see {folder}, and so would see {path}: move that elsewhere")

    def _set_up(self, handle: LocalHandle) -> None:
        for number, command in enumerate(self._template.setup, 1):
            result = handle.invoke(command, self.home).run(setup=True, user="root" if self.home else None)
            if result.exit_code:
                said = (result.stderr.strip() or result.stdout.strip())[-_LAST_OF_OUTPUT:]
                lines = [f"setup command {number} ended with exit code {result.exit_code}", said, *result.denials]
                raise PolicyError("\n".join(map(str, filter(None, lines))))
        if self._template.setup and handle.runtime.has_users and self.home:
            transfer.make_home(handle.runtime.context, self.home, handle.runtime.ids(USER))
