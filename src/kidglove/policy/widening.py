"""What a layer grants beyond the layers beneath it. This list is all that trust guards."""

from __future__ import annotations

from kidglove.policy.layers import DEFAULT_APPROVAL, DEFAULT_BACKEND, DEFAULT_MODE, MODES, NEVER, UNTRUSTED, Layer
from kidglove.policy.mcp_values import McpServer
from kidglove.policy.network import Credential, Network
from kidglove.policy.sections import Env, Filesystem, Limits
from kidglove.policy.units import format_duration, format_size
from kidglove.text import printable, shell_word

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Item = TypeVar("Item")


def widenings(base: Layer, layer: Layer) -> list[str]:
    """Return one readable line for each grant."""
    lines = []
    mode, backend = base.sandbox or DEFAULT_MODE, base.backend or DEFAULT_BACKEND
    if layer.sandbox and MODES.index(layer.sandbox) > MODES.index(mode):
        lines.append(f"sandbox: {layer.sandbox} instead of {mode}")
    if layer.backend and layer.backend != backend:
        lines.append(f"backend: {layer.backend} instead of {backend}")
    if layer.image and layer.image != base.image:
        lines.append(f"image: {layer.image}")
    lines += [f"devices: {path}" for path in _added(base.devices, layer.devices)]
    approval = base.approval or DEFAULT_APPROVAL
    if layer.approval and _leniency(layer.approval) > _leniency(approval):
        lines.append(f"approval: {layer.approval} instead of {approval}")
    lines += [f"commands.allow: {rule}" for rule in _added(base.commands.allow, layer.commands.allow)]
    lines += [_server(server) for server in _added(base.mcp, layer.mcp)]
    lines += _filesystem(base.filesystem, layer.filesystem)
    lines += _env(base.env, layer.env)
    lines += _network(base.network, layer.network)
    lines += [_credential(credential) for credential in _added(base.credentials, layer.credentials)]
    lines += _limits(base.limits.or_defaults(), layer.limits)
    return [printable(line) for line in lines]


def _leniency(approval: str) -> int:
    """How much runs without a question."""
    return {UNTRUSTED: 0, NEVER: 2}.get(approval, 1)


def _server(server: McpServer) -> str:
    given = f" with {', '.join(server.env)}" if server.env else ""
    command = " ".join(map(shell_word, server.command))
    return f"mcp: {server.name}: `{command}` runs outside the sandbox{given}, and offers {', '.join(server.tools)}"


def _filesystem(base: Filesystem, files: Filesystem) -> list[str]:
    # Only the very same path counts as granted: one beneath it could be a symlink to anywhere.
    lines = [f"filesystem.read: {path}" for path in _added(base.read + base.write, files.read)]
    lines += [f"filesystem.write: {path}" for path in _added(base.write, files.write)]
    lines += [f"filesystem.unprotect: {name}" for name in _added(base.unprotect, files.unprotect)]
    if files.git == "commit" and base.git != "commit":
        lines.append("filesystem.git: commit")
    return lines


def _env(base: Env, env: Env) -> list[str]:
    values = dict(base.set)
    # Passing a variable undoes an earlier `set`, which may have been masking the real value.
    already_passed = tuple(name for name in base.passed if name not in values)
    lines = [f"env.pass: {name}" for name in _added(already_passed, env.passed)]
    return lines + [f"env.set: {name}" for name, value in env.set if values.get(name) != value]


def _network(base: Network, network: Network) -> list[str]:
    # Only the very same rule counts as granted: a narrower host takes precedence, and so can lift a limit.
    lines = [f"network.allow: {rule}" for rule in _added(base.allow, network.allow)]
    lines += [f"network.setup: {rule}" for rule in _added(base.setup, network.setup)]
    lines += [f"network.private: {cidr}" for cidr in _added(base.private, network.private)]
    return lines + [f"network.resolve: {name} to {address}" for name, address in _added(base.resolve, network.resolve)]


def _credential(credential: Credential) -> str:
    if credential.from_command:
        # It will run outside the sandbox, so the person must see all of it.
        source = f"the output of `{' '.join(map(shell_word, credential.from_command))}`, run outside the sandbox,"
    else:
        source = f"the file {credential.from_file}" if credential.from_file else f"${credential.from_env}"
    terms = [f"{source} is sent to {', '.join(map(str, credential.hosts))}"]
    terms += [f"sets {variable}" for variable, _ in credential.base_urls]
    if credential.other_keys == "allow":
        terms.append("other keys are allowed")
    return f"credentials: {credential.name}: {'; '.join(terms)}"


def _limits(base: Limits, limits: Limits) -> list[str]:
    lines = []
    for name, value in limits._asdict().items():
        ceiling = getattr(base, name)
        if value is not None and ceiling is not None and value > ceiling:
            lines.append(f"limits.{name}: {_amount(name, value)} instead of {_amount(name, ceiling)}")
    return lines


def _amount(limit: str, value: float) -> str:
    if limit in ("memory", "disk", "output"):
        return format_size(int(value))
    return format_duration(value) if limit == "timeout" else str(value)


def _added(before: tuple[Item, ...], after: tuple[Item, ...]) -> list[Item]:
    known = set(before)
    return [entry for entry in after if entry not in known]
