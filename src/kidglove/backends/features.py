"""What a back end may be able to enforce, and which keys of a policy ask for each."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.policy.model import Policy

# Each word, in the order in which tables show them, with what it means.
FEATURES = {
    "files": "only granted folders can be read or written",
    "masks": "secrets, `hide`, `protect` and `git` within a granted folder",
    "offline": "no network by default",
    "egress": "`network`, `credentials` and `mcp`",
    "memory": "`limits.memory`",
    "cpus": "`limits.cpus`",
    "pids": "`limits.pids`",
    "disk": "`limits.disk`",
    "fuel": "`limits.fuel`",
    "layers": "review mode and snapshots",
    "images": "`image`",
    "checkpoints": "snapshots keep memory too",
    "grants": "a path can be granted while it runs",
    "devices": "`devices`",
}
KERNELS = {"none": "no boundary", "shared": "shared with the host", "own": "its own"}
LIMITS = frozenset(("memory", "cpus", "pids", "disk"))


def asked_for(policy: Policy) -> list[tuple[str, str]]:
    """(key, feature) for each key that the policy states. A timeout and the cap on output hold everywhere."""
    files, network, limits = policy.filesystem, policy.network, policy.limits
    is_read_only = policy.sandbox == "read-only"
    stated = (
        ('sandbox = "read-only"', "files", is_read_only),
        ("filesystem.read", "files", files.read),
        ("filesystem.write", "files", files.write),
        ("filesystem.hide", "masks", files.hide),
        ("filesystem.protect", "masks", files.protect),
        ("filesystem.git", "masks", files.git and not is_read_only),
        ("filesystem.undo_size", "undo", files.undo_size),
        ("filesystem.undo_age", "undo", files.undo_age),
        ("network.allow", "egress", network.allow),
        ("network.setup", "egress", network.setup),
        ("network.deny", "offline", network.deny),
        ("credentials", "egress", policy.credentials),
        ("mcp", "egress", policy.mcp),
        ("limits.fuel", "fuel", limits.fuel),
        ("image", "images", policy.image),
        ("devices", "devices", policy.devices),
        ("gpu", "devices", policy.gpu),
        ("profile", "egress", policy.profile),
        ("publish", "egress", policy.publish),
        ("ssh_agent", "egress", policy.ssh_agent),
        *((f"limits.{name}", name, getattr(limits, name)) for name in sorted(LIMITS)),
    )
    return [(key, feature) for key, feature, value in stated if value]
