"""A template, made ready: its setup run once, and a pool of sandboxes that start from the result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from kidglove import AsyncPool, AsyncSandbox, KidgloveError, Policy, PolicyError, Snapshot
from kidglove.policy.paths import is_within
from kidglove.sandbox import hosting
from kidglove.sandbox.sizing import MOST_SANDBOXES
from kidglove.service.config import Template
from kidglove.service.runner import Launch, TemplateFacts

USER, HOME = "user", "/home/user"
_DEFAULT_MEMORY = "2G"
_LAST_OF_OUTPUT = 2000


class Prepared:
    def __init__(self, template: Template, private_paths: Sequence[str]) -> None:
        """No sandbox may see any of `private_paths`."""
        self._template = template
        self._private_paths = private_paths
        self.snapshot: Snapshot | None = None
        self.pool: AsyncPool | None = None

    async def open(self) -> None:
        try:
            await self._open()
        except KidgloveError as error:
            raise PolicyError(f"the template {self._template.name}: {error}") from None

    async def _open(self) -> None:
        policy = self._template.policy
        can = await hosting.on_thread(lambda: hosting.abilities(policy))
        if not can.is_confined:
            raise PolicyError(f"the {can.backend} back end would let a sandbox reach the service: choose another")
        if self._template.setup and not can.has_snapshots:
            raise PolicyError(f"setup needs snapshots, which the {can.backend} back end lacks")
        if can.has_images and not policy.image:
            policy = policy.merge(Policy(image="host"))
        if can.limits_memory and not policy.limits.memory:
            policy = policy.merge(Policy(limits={"memory": _DEFAULT_MEMORY}))
        async with AsyncSandbox(policy=policy) as box:
            self._check_sight(box)
            has_users = hosting.has_users(box)
            self.home = await self._add_account(box, has_users) if policy.image else None
            if policy.image == "host":
                await _quicken_login(box)
            await self._set_up(box, has_users)
            self.user = await hosting.looked_up(box, USER) if has_users else USER
            if can.has_snapshots:
                self.snapshot = await box.snapshot()
        self.policy = hosting.without_image(policy) if self.snapshot else policy
        limits = policy.limits.or_defaults()
        self.facts = TemplateFacts(
            backend=can.backend,
            hides_neighbours=can.hides_neighbours,
            shares_kernel=can.shares_kernel,
            has_users=has_users,
            has_snapshots=can.has_snapshots,
            keeps_memory=can.keeps_memory and (has_users or can.backend != "gvisor"),  # runsc needs several ids
            memory=limits.memory or 0,
            cpus=limits.cpus or os.cpu_count() or 1,
            disk=limits.disk or 0,
            pids=limits.pids or 0,
            output=limits.output or 0,
            allowed=policy.network.allow,
        )
        if size := self._template.pool:
            self.pool = await AsyncPool(policy=self.policy, snapshot=self.snapshot, size=size, max_size=MOST_SANDBOXES)

    async def start(self, launch: Launch, snapshot: Snapshot | None) -> AsyncSandbox:
        own = launch.policy or {}
        limits = {name: value for name, value in (("memory", launch.memory), ("cpus", launch.cpus)) if value}
        limits = own.get("limits", {}) | limits
        if self.pool and not (own or limits or snapshot):
            box = await self.pool.claim()  # Nothing runs in it yet.
            try:
                if launch.narrowing:
                    await hosting.narrow(box, launch.narrowing)
            except BaseException:
                await box.close()
                raise
            return box
        # The operator may have lowered the template's limits since this sandbox was paused.
        lower = {name: min(value, getattr(self.facts, name)) for name, value in limits.items()}
        policy = self.policy.merge(Policy(**own | {"limits": lower}))
        return await hosting.start(policy, snapshot or self.snapshot, launch.narrowing)

    async def close(self) -> None:
        if self.pool:
            await self.pool.close()

    def _check_sight(self, box: AsyncSandbox) -> None:
        for folder in map(os.path.realpath, hosting.host_folders(box)):
            for path in self._private_paths:
                if is_within(os.path.realpath(path), folder):
                    raise PolicyError(f"its sandboxes see {folder}, and so would see {path}: move that elsewhere")

    async def _add_account(self, box: AsyncSandbox, has_users: bool) -> str:
        """By file calls alone, since an image may have no `adduser`. Returns the account's home."""
        passwd, group = [await _lines(box, path) for path in ("/etc/passwd", "/etc/group")]
        if not any(line.startswith(b"user:") for line in passwd):
            taken = {line.split(b":")[2] for line in passwd + group if line.count(b":") > 2}
            number = next(n for n in range(1000, 60000) if b"%d" % n not in taken) if has_users else 0
            passwd.append(b"user:x:%d:%d::%b:/bin/bash" % (number, number, HOME.encode()))
            if not any(line.startswith(b"user:") for line in group):
                group.append(b"user:x:%d:" % number)
            for path, lines in (("/etc/passwd", passwd), ("/etc/group", group)):
                await box.write_file(path, b"\n".join([*lines, b""]), user="root")
        home = await hosting.home_of(box, USER) if has_users else HOME
        await hosting.make_home(box, home, USER if has_users else None)
        return home

    async def _set_up(self, box: AsyncSandbox, has_users: bool) -> None:
        for number, command in enumerate(self._template.setup, 1):
            result = await box.run(command, setup=True, cwd=self.home, user="root" if self.home else None)
            if result.exit_code:
                said = (result.stderr.strip() or result.stdout.strip())[-_LAST_OF_OUTPUT:]
                lines = [f"setup command {number} ended with exit code {result.exit_code}", said, *result.denials]
                raise PolicyError("\n".join(map(str, filter(None, lines))))
        if self._template.setup and has_users and self.home:
            await hosting.make_home(box, self.home, USER)


async def _quicken_login(box: AsyncSandbox) -> None:
    """The SDK runs each command in a login shell, where Debian's profile starts `id` to learn what bash knows."""
    with suppress(OSError):
        profile = await box.read_file("/etc/profile", user="root")
        await box.write_file("/etc/profile", profile.replace(b'"$(id -u)"', b'"${EUID:-$(id -u)}"'), user="root")


async def _lines(box: AsyncSandbox, path: str) -> list[bytes]:
    try:
        return (await box.read_file(path, user="root")).splitlines()
    except FileNotFoundError:
        return []
