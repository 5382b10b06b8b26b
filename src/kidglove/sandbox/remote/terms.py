"""What a policy asks of a server. Each part is enforced there or here, or is refused. No I/O."""

from __future__ import annotations

from kidglove.errors import PolicyError
from kidglove.policy.hosts import authority
from kidglove.policy.layers import UNTRUSTED, WORKSPACE_WRITE
from kidglove.policy.model import Policy
from kidglove.policy.network import Rule
from kidglove.sandbox.remote.transport import Message

SERVERS_LIMITS = ("memory", "cpus", "pids", "disk")  # `timeout` and `output` go with each command


def terms_of(policy: Policy) -> Message:
    files, network = policy.filesystem, policy.network
    impossible = {
        f'sandbox = "{policy.sandbox}"': policy.sandbox != WORKSPACE_WRITE,
        f'approval = "{UNTRUSTED}"': policy.approval == UNTRUSTED,
        **{name: getattr(policy, name) for name in ("image", "devices", "credentials", "mcp")},
        **{f"filesystem.{name}": getattr(files, name) for name in ("read", "write", "protect")},
        'filesystem.git = "read-only"': files.git == "read-only",
        **{f"network.{name}": getattr(network, name) for name in ("setup", "private", "resolve")},
        "a network rule with methods, paths or upload": any(
            rule.limits_requests() or rule.upload is not None for rule in network.allow + network.deny
        ),
        "limits.fuel": policy.limits.fuel,
    }
    if stated := [name for name, value in impossible.items() if value]:
        raise PolicyError(
            f"on a server only a template can set {' and '.join(stated)}: remove that from the policy, and choose a"
            " template with ?template=NAME in the server's URL"
        )
    return {
        "backend": policy._layer.backend,
        "isolation": policy.isolation,
        "limits": {name: value for name in SERVERS_LIMITS if (value := getattr(policy.limits, name))},
        "allow_hosts": _entries(network.allow),
        "deny_hosts": _entries(network.deny),
        "deny_commands": [*policy.commands.deny, *policy.commands.ask],  # Nobody can be asked, so the answer is no.
    }


def _entries(rules: tuple[Rule, ...]) -> list[str]:
    return [entry for rule in rules for entry in [authority(rule.host, port) for port in rule.ports] or [rule.host]]
