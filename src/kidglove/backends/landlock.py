"""A weaker back end for hosts without user namespaces: Landlock and seccomp on the host's own filesystem."""

from __future__ import annotations

import os

from kidglove.backends import base, enforcement, features, launch, syscall_rules
from kidglove.backends.base import Backend, Layout
from kidglove.backends.mount_plan import DEVICES
from kidglove.core.linux import landlock
from kidglove.core.plan import Plan
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import system
from kidglove.policy.paths import config_folder, is_within, state_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.backends.base import Instance, Spec
    from kidglove.host.sessions import Session
    from kidglove.host.shares import Share
    from kidglove.policy.model import Policy

_DEVICE = landlock.EDIT | landlock.CONTROL_DEVICE
# Enough for the semaphores of `multiprocessing`, without a listing of what others keep there.
_SHARED_MEMORY = landlock.EDIT | landlock.MAKE_FILE | landlock.REMOVE_FILE


class Landlock(Backend):
    name = "landlock"
    can_protect = False
    enforces = features.LIMITS | {"files", "offline", "grants"}

    def check(self, policy: Policy) -> None:
        if not landlock.abi():
            raise SandboxError(
                "the landlock back end needs Linux 5.13 or later with `landlock` in its `lsm=` boot option"
            )
        for key, given in (
            ("network.allow", policy.network.allow),
            ("network.setup", policy.network.setup),
            ("credentials", policy.credentials),
        ):
            if given:
                raise PolicyError(
                    f"the landlock back end cannot enforce {key}: without a network of its own, a command could go"
                    " around the proxy. Remove the key, or use the native back end"
                )
        files = policy.filesystem
        has_writable_git = policy.sandbox != "read-only" or files.write
        for key, stated in (
            ("hide", files.hide),
            ("protect", files.protect),
            ("git", has_writable_git and files.git),
        ):
            if stated:
                raise PolicyError(
                    f"the landlock back end cannot enforce filesystem.{key}, since it cannot mask or lock a path"
                    " within a granted folder. Remove the key, or use the native back end"
                )
        super().check(policy)

    def lay_out(
        self, workspace: str | None, shares: Sequence[Share], kept_home: str | None, session: Session
    ) -> Layout:
        for own in (state_folder(), os.path.realpath(config_folder())):
            for share in shares:
                if is_within(own, share.source):
                    raise PolicyError(
                        f"the landlock back end cannot hide {own}, where kidglove keeps its settings and what you"
                        f" trust. Grant something narrower than {share.path}"
                    )
        return base.plain_layout(workspace, kept_home, session)

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        base.write_settings(spec)
        abi = landlock.abi()
        limits = spec.policy.limits.or_defaults()
        budget = enforcement.budget(limits, launch.cgroups(), spec.largest_file, own_user=False)
        groups = [
            "no namespaces",
            *["no named sockets"] * (abi < landlock.ABI_SOCKETS),
            *["no truncation by path"] * (abi < landlock.ABI_TRUNCATE),
            *["no setuid files", "no openat2", "one owner"] * (os.geteuid() == 0),
            *["fixed processors"] * bool(budget.processors),
        ]
        seccomp = syscall_rules.program(*groups)
        return launch.launch(Plan(budget=budget, landlock_abi=abi, landlock_rules=_rules(spec), seccomp=seccomp))


def _rules(spec: Spec) -> tuple[tuple[str, int], ...]:
    layout = spec.layout
    # The only masks that reach this back end are credentials in read-only folders, which rules can go around.
    secrets = {protection.path for protection in spec.protective_mounts}
    if os.geteuid() == 0:
        secrets.update(system.private_settings())
    rules = [
        *((device, _DEVICE) for device in (*DEVICES, "/dev/ptmx", "/dev/pts")),
        ("/dev/shm", _SHARED_MEMORY),
        ("/proc", landlock.READ),
        (layout.settings, landlock.READ),
        (layout.home, landlock.WRITE),
        (layout.temp, landlock.WRITE),
        (layout.workspace, landlock.READ if spec.policy.sandbox == "read-only" else landlock.WRITE),
        *((share.source, landlock.WRITE) for share in spec.shares if share.writable),
        *((path, landlock.CONNECT) for path in spec.sockets),
    ]
    secrets = {os.path.realpath(path) for path in secrets}
    for folder in (*system.describe().folders, *(share.source for share in spec.shares if not share.writable)):
        rules += _readable_except(folder, secrets)
    return tuple((os.path.realpath(path), rights) for path, rights in rules)


def _readable_except(path: str, secrets: set[str]) -> list[tuple[str, int]]:
    if any(is_within(path, secret) for secret in secrets):
        return []
    if not any(is_within(secret, path) for secret in secrets):
        return [(path, landlock.READ)]
    with os.scandir(path) as entries:
        children = [entry.path for entry in entries if not entry.is_symlink()]
    return [(path, landlock.LIST), *(rule for child in children for rule in _readable_except(child, secrets))]


def shortcomings(abi: int) -> list[str]:
    """What this back end leaves open or breaks on a kernel with this Landlock version."""
    always = [
        "secrets in the workspace are readable, and .git and editor settings are writable",
        "modes and times of the user's files can be changed anywhere",
        "the user's other terminals and shared memory can be opened, and the host's processes listed",
        "there is no network at all, not even loopback",
    ]
    older = {
        landlock.ABI_SOCKETS: "named Unix sockets do not work",
        landlock.ABI_SCOPES: "the user's other processes can be signalled, one at a time",
        landlock.ABI_TRUNCATE: "truncate(2) does not work",
        landlock.ABI_MOVE: "a file cannot be renamed into another folder",
    }
    return always + [text for first, text in older.items() if abi < first]
