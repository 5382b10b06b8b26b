"""The owner's side of the launcher."""

from __future__ import annotations

import _thread
import errno
import os
import resource
import select

from kidglove.backends.base import Instance
from kidglove.backends.launcher.source import zygote
from kidglove.core import wire
from kidglove.core.linux import cgroups as linux_cgroups
from kidglove.core.linux import numbers, privileges
from kidglove.core.plan import (
    COVER,
    HITS,
    LEND,
    LENT_NAMESPACES,
    MEMORY,
    NAMESPACE_STEP,
    SCRATCH_ONLY,
    SHIFTED_IDS,
    Failure,
    decode,
    encode,
    scratch_name,
)
from kidglove.core.posix import socket
from kidglove.core.protocol import MAX_PAYLOAD
from kidglove.errors import SandboxError
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from kidglove.core.plan import Plan, ProtectiveMount

_TIMEOUT = 120.0
_SPARE_DESCRIPTORS = 256
_UNHEARD = Failure("reaching the launcher", 0, "it ended without a word")

_cgroups: dict[int, dict[str, linux_cgroups.Parent]] = {}  # by user
_cgroups_lock = _thread.allocate_lock()


class LaunchError(SandboxError):
    def __init__(self, failure: Failure) -> None:
        self.step, self.code = failure.step, failure.code
        self.reason = printable(f"{failure.step}: {failure.reason}")
        super().__init__(f"the sandbox did not start ({self.reason}). `kidglove doctor` checks this host")

    def __reduce__(self) -> tuple[type[SandboxError], tuple[str]]:
        return SandboxError, (str(self),)

    @property
    def denied(self) -> bool:
        return self.step == NAMESPACE_STEP and self.code in (
            errno.EPERM,
            errno.EACCES,
            errno.ENOSPC,
            errno.EINVAL,
        )


def find_cgroups() -> dict[str, linux_cgroups.Parent]:
    return linux_cgroups.delegated({os.getpid(), zygote.start()})


def cgroups() -> dict[str, linux_cgroups.Parent]:
    """The controllers delegated to this process, found once."""
    user = os.geteuid()
    with _cgroups_lock:
        if user not in _cgroups:
            _cgroups[user] = find_cgroups()
            linux_cgroups.remove_abandoned(_cgroups[user])
        return _cgroups[user]


def collect_garbage() -> dict[str, int]:
    return {"cgroups": linux_cgroups.remove_abandoned(find_cgroups())}


def expect_launch() -> None:
    cgroups()  # first, since a delegated group can be made ready only while it holds no third process
    zygote.expect_first()


def launch(
    plan: Plan, socket_channel: int | None = None, beside: Instance | None = None, users: int | None = None
) -> Instance:
    """`users` is a user namespace with subordinate ids."""
    try:
        return _launch(plan, socket_channel, beside, users)
    except LaunchError as error:
        if error.step != _UNHEARD.step:
            raise
    # A zygote that was just killed, or a spare keeper that has failed, takes a request with it.
    return _launch(plan, socket_channel, beside, users)


def _launch(plan: Plan, socket_channel: int | None, beside: Instance | None, users: int | None) -> Instance:
    if numbers.MACHINE not in numbers.AUDIT_ARCH:
        raise SandboxError(f"kidglove runs on x86-64 and aarch64, and this is {numbers.MACHINE}")
    control, monitors_end = wire.pair()
    door, guests_end = wire.pair(socket.SOCK_SEQPACKET)
    instance = _Launched(control, door, plan)
    lent: list[int] = []
    try:
        if isinstance(beside, _Launched):
            name, lent = beside.lend()
            plan = plan._replace(joins=name)
        elif users is not None:
            lent = [os.dup(users)]
        elif plan.runtime:
            lent = [os.dup(pipe) for pipe in plan.runtime.pipes]
        _keep_descriptors_spare(door.fileno())
        word = _how_to_launch(plan)
        try:
            extra = () if socket_channel is None else (socket_channel,)
            zygote.send(monitors_end.fileno(), guests_end.fileno(), *extra, word=word)
        finally:
            monitors_end.close()
            guests_end.close()
        instance.start(plan, lent)
        if word == wire.LAUNCH_IN_SPARE:
            zygote.expect_more()
    except BaseException:
        instance.close()
        raise
    finally:
        for descriptor in lent:
            os.close(descriptor)
    return instance


def _how_to_launch(plan: Plan) -> bytes:
    if plan.runtime:
        return wire.LAUNCH_WITH_BRIDGE
    return wire.LAUNCH_IN_SPARE if plan.suits_spare(is_root=os.geteuid() == 0) else wire.LAUNCH


def is_shifted(instance: Instance) -> bool:
    return isinstance(instance, _Launched) and instance.is_shifted


def _keep_descriptors_spare(newest: int) -> None:
    """The usual soft limit of 1,024 is too few for hundreds of sandboxes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if newest > soft - _SPARE_DESCRIPTORS and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


class _Launched(Instance):
    def __init__(self, control: socket.socket, door: socket.socket, plan: Plan) -> None:
        self.is_shifted = plan.shift
        self.has_users = bool(plan.capabilities & privileges.OVER_USERS)
        self.made_paths = tuple(mount.target for mount in plan.mounts if mount.create)
        self._runtime = plan.runtime
        self._hits: dict[str, int] = {}
        self._control = control
        self._door = door
        self._control_lock = _thread.allocate_lock()
        self._door_lock = _thread.allocate_lock()
        control.settimeout(_TIMEOUT)
        door.settimeout(_TIMEOUT)

    def start(self, plan: Plan, lent: list[int]) -> None:
        try:
            wire.send(self._control, encode(plan))
            if lent:
                wire.send_descriptors(self._control, *lent)
            answer = self._door.recv(1 << 16)
        except OSError:
            answer = b""
        failure = decode(answer) if answer else _UNHEARD
        if failure:
            raise LaunchError(failure)

    def connect(self) -> socket.socket:
        ours, theirs = wire.pair()
        try:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_PAYLOAD)
            with self._door_lock:
                wire.send_descriptors(self._door, theirs.fileno())
        except OSError:
            ours.close()
            raise SandboxError("the sandbox is no longer running") from None
        finally:
            theirs.close()
        return ours

    def protect(self, protective_mounts: Sequence[ProtectiveMount]) -> None:
        self._ask(COVER, tuple(protective_mounts))

    def open_scratch(self, targets: Sequence[str]) -> tuple[list[int], int]:
        descriptors = self._ask(SCRATCH_ONLY, tuple(map(scratch_name, targets)), descriptors=len(targets))[1]
        return descriptors, SHIFTED_IDS.start if self.is_shifted else 0

    def save_memory(self) -> str | None:
        assert self._runtime and self._runtime.exchange
        if self._runtime.why_no_save:
            raise SandboxError(f"only files can be kept here: {self._runtime.why_no_save}")
        folder = f"{self._runtime.exchange}/{MEMORY}"
        os.mkdir(folder)
        ours, theirs = wire.pair()
        try:
            with self._door_lock:
                wire.send_descriptors(self._door, theirs.fileno(), theirs.fileno())
            theirs.close()
            answer = decode(wire.receive(ours))
        except (OSError, EOFError):
            raise SandboxError("the sandbox is no longer running") from None
        finally:
            ours.close()
            theirs.close()
        if isinstance(answer, Failure):
            raise SandboxError(printable(f"the snapshot failed, and the sandbox has ended ({answer.reason})"))
        if isinstance(answer, str):
            raise SandboxError(
                f"memory cannot be saved while {printable(answer)}: end that process, or keep only files"
            )
        return folder if answer else None

    def exit_reason(self) -> str | None:
        with self._door_lock:
            try:
                if self._runtime and select.select([self._door], [], [], 0)[0] and (said := self._door.recv(1 << 16)):
                    return LaunchError(decode(said)).reason
            except (OSError, ValueError):
                pass
        return None

    def limit_hit(self) -> str | None:
        if self._runtime is None:
            return None
        before, self._hits = self._hits, dict(self._ask(HITS, None)[0])
        return next((name for name, count in self._hits.items() if count > before.get(name, 0)), None)

    def hang_up(self) -> None:
        with self._control_lock:
            try:
                # Unlike closing, this is heard even if a forked child of ours holds a copy of the socket.
                self._control.shutdown(socket.SHUT_WR)
            except OSError:
                pass

    def lend(self) -> tuple[str, list[int]]:
        return self._ask(LEND, None, descriptors=len(LENT_NAMESPACES) + 1)

    def _ask(self, op: str, argument: object, *, descriptors: int = 0) -> tuple[Any, list[int]]:
        with self._control_lock:
            try:
                wire.send(self._control, encode((op, argument)))
                answer = decode(wire.receive(self._control))
                if isinstance(answer, Failure):
                    raise SandboxError(printable(f"{answer.step}: {answer.reason}"))
                received = wire.receive_descriptors(self._control, descriptors) if descriptors else []
            except (OSError, EOFError):
                raise SandboxError("the sandbox is no longer running") from None
        if len(received) < descriptors:  # The kernel drops those that there is no room for.
            for descriptor in received:
                os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return answer, received

    def close(self) -> None:
        self.hang_up()
        with self._control_lock:
            try:
                self._control.recv(1)
            except OSError:
                pass
            self._control.close()
        with self._door_lock:
            self._door.close()
