"""A sandbox provider for Inspect: `sandbox="kidglove"`, or `sandbox=("kidglove", "kidglove.toml")`.

No policy file is looked for. Inspect would hand over a found file as if it had been chosen, and it would need no trust.
"""

import asyncio
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from kidglove.backends.registry import backend_for
from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox.asynchronous import async_sandbox_for
from kidglove.sandbox.sandbox import Sandbox, local_handle_of, runtime_of
from kidglove.sandbox.threads import on_thread
from kidglove.storage.layers.snapshots import Snapshot
from kidglove.text import printable

try:
    from inspect_ai import util
except ImportError:
    raise KidgloveError('this needs Inspect: run `pip install ".[inspect]"` in a clone of kidglove') from None

_USER = "inspect"
_HOME = f"/home/{_USER}"
_ADD_USER = f"(id {_USER} || useradd --home {_HOME} --shell /bin/bash {_USER}) && install -d -o {_USER} {_HOME}"
_NOT_EXECUTABLE = 126


class _Template:
    """What the samples of one configuration start from."""

    def __init__(self, config: object) -> None:
        if not isinstance(config, str | None):
            raise PolicyError("the config of a kidglove sandbox is the path of a kidglove.toml")
        self.policy = Policy.load(config) if config else Policy()
        self.snapshot: Snapshot | None = None
        self.user: str | None = None
        backend = backend_for(self.policy)
        if self.policy.image in (None, "host") and backend.has_layers:
            self._prepare_host(Policy(image="host", backend=backend.name))

    def _prepare_host(self, plain: Policy) -> None:
        with Sandbox(policy=plain) as box:
            if runtime_of(box).has_users:
                added = box.run(_ADD_USER)
                if added.exit_code:
                    raise SandboxError(f"the default user could not be added: {printable(added.stderr[-500:])}")
                self.user = _USER
            self.snapshot = box.snapshot()


@util.sandboxenv(name="kidglove")
class KidgloveSandbox(util.SandboxEnvironment):
    _templates: ClassVar[dict[object, _Template]] = {}

    def __init__(self, box: Sandbox, user: str | None) -> None:
        super().__init__()
        self._box, self._handle = async_sandbox_for(box), local_handle_of(box)
        self._user = user
        self._folder = _HOME if user else box.workspace

    @classmethod
    async def task_init(cls, task_name: str, config: util.SandboxEnvironmentConfigType | None) -> None:
        cls._templates[config] = await asyncio.to_thread(_Template, config)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        cls._templates.pop(config, None)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        if config not in cls._templates:
            await cls.task_init(task_name, config)
        template = cls._templates[config]
        box = await on_thread(lambda: Sandbox(policy=template.policy, snapshot=template.snapshot), Sandbox.close)
        return {"default": cls(box, template.user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: util.SandboxEnvironmentConfigType | None,
        environments: dict[str, util.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        with self._as_inspects_errors():
            user = await self._checked(user)
            folder = os.path.join(self._folder, cwd) if cwd else self._folder
            result = await self._box.run(cmd, stdin=input, cwd=folder, env=env, user=user, timeout=timeout)
        most = util.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = (data[-most:].decode(errors="replace") for data in (result.stdout_bytes, result.stderr_bytes))
        if result.limit == "timeout":
            raise util.SandboxTimeoutError("the command timed out", stdout + stderr, reason="command")
        if result.limit == "output":
            raise util.OutputLimitExceededError(f"{self._handle.traits.output_limit} bytes", stdout + stderr)
        if result.exit_code == _NOT_EXECUTABLE and stderr == f"kidglove: {cmd[0]}: {os.strerror(errno.EACCES)}\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return util.ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with self._as_inspects_errors():
            await self._box.write_file(os.path.join(self._folder, file), contents, user=await self._checked(user))

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limits = util.SandboxEnvironmentLimits
        path, most = os.path.join(self._folder, file), limits.MAX_READ_FILE_SIZE
        with self._as_inspects_errors():
            user = await self._checked(user)
            try:
                data = await asyncio.to_thread(self._handle.read_file, path, user, most)
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise util.OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
                raise
        return data.decode() if text else data

    async def _checked(self, user: str | None) -> str | None:
        """Inspect tells a user that cannot be had from a sandbox that has failed."""
        if user is None:
            return self._user
        runtime = self._handle.runtime
        try:
            await asyncio.to_thread(runtime.account, user)
        except KidgloveError as error:
            if runtime.has_ended:
                raise
            raise util.SandboxUserUnsupportedError(str(error)) from None
        return user

    @contextmanager
    def _as_inspects_errors(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            raise util.SandboxUnavailableError(str(error)) from None
