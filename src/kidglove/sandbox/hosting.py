"""What a front end that hosts sandboxes for others needs beyond the public classes."""

from __future__ import annotations

import errno
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kidglove.backends.registry import backend_for
from kidglove.core import protocol
from kidglove.core.plan import LISTENER
from kidglove.errors import PolicyError, SandboxError
from kidglove.policy.model import Policy
from kidglove.sandbox import validation
from kidglove.sandbox.asynchronous import AsyncProcess, AsyncSandbox
from kidglove.sandbox.local.accounts import KnownUser
from kidglove.sandbox.local.exchange import Lost
from kidglove.sandbox.local.origin import origin_of
from kidglove.sandbox.local.runtime import Runtime
from kidglove.sandbox.local.streams import Channel
from kidglove.sandbox.process import Process
from kidglove.sandbox.sandbox import Sandbox
from kidglove.sandbox.threads import on_thread as on_thread
from kidglove.workspace.disk import usage as disk_usage

if TYPE_CHECKING:
    from kidglove.policy.network import Narrowing
    from kidglove.storage.layers.snapshots import Snapshot

_TIMEOUT = 10.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ETOOMANYREFS, errno.EAGAIN)


@dataclass(frozen=True)
class Abilities:
    """Of the back end that a policy chooses."""

    backend: str
    is_confined: bool  # to its own files and off the host's network
    hides_neighbours: bool  # the processes and terminals of other sandboxes
    shares_kernel: bool
    has_images: bool
    has_snapshots: bool
    keeps_memory: bool
    limits_memory: bool


@dataclass(frozen=True)
class Usage:
    processor_seconds: float
    memory: int
    disk: int


def abilities(policy: Policy) -> Abilities:
    backend = backend_for(policy)
    can = backend.enforces
    return Abilities(
        backend=backend.name,
        is_confined=backend.isolates and {"files", "offline"} <= can,
        hides_neighbours=backend.can_protect,
        shares_kernel=backend.kernel != "own",
        has_images="images" in can,
        has_snapshots=backend.has_layers,
        keeps_memory="checkpoints" in can,
        limits_memory="memory" in can,
    )


def without_image(policy: Policy) -> Policy:
    """To start from a snapshot, which brings the very image that it was taken on."""
    return Policy._of(policy._layer._replace(image=None))


def image_of(snapshot: Snapshot) -> str | None:
    return snapshot._image


def has_users(box: AsyncSandbox) -> bool:
    runtime = box._box._handle.runtime
    return bool(runtime.origin.image and runtime.context.instance and runtime.context.instance.has_users)


async def home_of(box: AsyncSandbox, user: str) -> str:
    account = await on_thread(lambda: box._box._handle.runtime.account(user))
    return account.home if account else "/root"


async def looked_up(box: AsyncSandbox, user: str) -> str:
    """The name, in a form that stands for its present account wherever a user is asked for."""
    if account := await on_thread(lambda: box._box._handle.runtime.account(user)):
        user = KnownUser(user)
        user.account = account
    return user


async def make_home(box: AsyncSandbox, folder: str, user: str | None) -> None:
    """Make the folder if need be, and give all that is in it to that user."""
    account = await on_thread(lambda: box._box._handle.runtime.account(user or "root"))
    with closing(
        await open_action(box, "make_home", "root", path=folder, owner=account and account.ids[:2])
    ) as channel:
        await channel.all_entries()


def host_folders(box: AsyncSandbox) -> list[str]:
    """The host's folders that it can see."""
    spec = box._box._handle.runtime.context.spec
    return [*(each.host_folder for each in spec.overlays if each.host_folder), *spec.policy.filesystem.read]


def is_alive(box: AsyncSandbox) -> bool:
    """It may block while the sandbox is frozen. A shortage in this process is not taken for its death."""
    context = box._box._handle.runtime.context
    if context.ended or context.instance is None:
        return False
    try:
        context.instance.connect().close()
    except SandboxError:
        return False
    except OSError as error:
        return error.errno in _SHORTAGES
    return True


async def launch(
    box: AsyncSandbox, command: validation.Command, *, cwd: str, has_input: bool, **options: Any
) -> AsyncProcess:
    """`box.start`, on one thread instead of three: a host has no approver to wait for in between."""

    def make() -> Process:
        process = box._box.start(command, cwd=cwd, **options)
        if not has_input:
            process.close_stdin()
        return process

    return AsyncProcess(await on_thread(make, Process.kill))


def pid_of(process: AsyncProcess) -> int:
    """As its sandbox numbers it. 0 if it never started."""
    return 0 if process._process._was_refused else process._process._job.pid


async def start(policy: Policy, snapshot: Snapshot | None, narrowing: Narrowing | None) -> AsyncSandbox:
    """A sandbox whose network is narrowed from its first instant."""

    def make() -> Sandbox:
        backend = backend_for(policy)
        origin = origin_of(None, policy, backend, keep_home=False, review=False, snapshot=snapshot)
        return object.__new__(Sandbox)._adopt(Runtime(backend, policy, origin._replace(narrowing=narrowing), None))

    return AsyncSandbox._around(await on_thread(make, Sandbox.close))


async def narrow(box: AsyncSandbox, narrowing: Narrowing) -> None:
    """Returns once the connections that it forbids are closed. It outlasts a reset, and a fork inherits it."""
    runtime = box._box._handle.runtime
    runtime.origin = runtime.origin._replace(narrowing=narrowing)
    if egress := runtime.egress:
        await on_thread(lambda: egress.narrow(narrowing))


async def open_action(box: AsyncSandbox, action: str, user: str | int | None, **fields: Any) -> Channel:
    """One of the actions of `guest/entries.py`, on absolute paths."""
    paths = {name: validation.encoded(fields[name], "the path") for name in ("path", "destination") if name in fields}
    return await Channel.open(box._box._handle.runtime, action, user, **fields | paths)


async def dial(box: AsyncSandbox, port: int) -> Channel:
    egress = box._box._handle.runtime.egress
    if egress is None:
        raise PolicyError("only a sandbox with a network of its own has ports")
    if any(each.kind == LISTENER and each.number == port for each in egress.wiring.listeners):
        # A visitor would be led out again, with the sandbox's network rules and credentials.
        raise OSError(errno.EACCES, f"port {port} leads out of the sandbox")
    return await Channel.open(box._box._handle.runtime, "dial", None, port=port)


async def usage(box: AsyncSandbox) -> Usage:
    return await on_thread(lambda: _usage(box))


def _usage(box: AsyncSandbox) -> Usage:
    runtime = box._box._handle.runtime
    with runtime.context.open(op="usage") as exchange:
        try:
            ticks, memory = protocol.parse_usage(exchange.receive(_TIMEOUT)[0][1])
        except (Lost, protocol.ProtocolError) as error:
            raise SandboxError(runtime.context.ended or str(error)) from None
    layers = [f"{each.folder}/upper" for each in runtime.context.spec.overlays]
    return Usage(ticks / 100, memory, disk_usage([*layers, *runtime.session.scratch_folders])[0])
