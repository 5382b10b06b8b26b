"""The flags that state a policy, for every command that starts or describes a sandbox."""

from __future__ import annotations

from kidglove import Policy
from kidglove.cli.project import add_workspace_flag, chosen_workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


def add_policy_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_workspace_flag(parser)
    add("--sandbox", metavar="MODE", help="read-only, workspace-write (default) or danger-full-access")
    add("--ask-for-approval", metavar="WHEN", help="untrusted, on-request, on-failure or never (default)")
    add("--policy", metavar="FILE", help="use this instead of the project's kidglove.toml")
    add(
        "--backend",
        metavar="NAME",
        help="native (default; on macOS seatbelt, which is unverified), or another that `kidglove doctor` lists",
    )
    add("--image", metavar="REF", help="run in this image, with a writable, throwaway root; `host` needs no download")
    add = parser.add_argument_group("access").add_argument
    add("--read", action="append", metavar="PATH", help="also let it read this")
    add("--write", action="append", metavar="PATH", help="also let it write this")
    add("--hide", action="append", metavar="PATH", help="make this path or pattern unreadable")
    add("--device", action="append", metavar="PATH", help="let it use this device, such as /dev/dri")
    add("--git", metavar="MODE", help="read-only (default), or commit")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass or set a variable")
    add("--allow-host", action="append", metavar="HOST[:PORT]", help="also *.DOMAIN, a CIDR block or preset:NAME")
    add("--profile", action="append", metavar="NAME", help="bring in an agent: claude, codex, gemini, opencode, aider")
    add(
        "--ssh-agent", action="store_true", help="let it log in to allowed hosts, and sign for git, with your SSH agent"
    )
    add("--gpu", action="store_true", help="let it use the NVIDIA or DRM devices (untested)")
    add = parser.add_argument_group("limits").add_argument
    add("--memory", metavar="SIZE", help="such as 512M (default: half of the machine's)")
    add("--cpus", metavar="N", help="such as 1.5 (default: all)")
    add("--pids", metavar="N", help="processes and threads (default: 4096)")
    add("--disk", metavar="SIZE", help="growth of what it can write (default: 16G)")
    add("--timeout", metavar="TIME", help="such as 30s or 10m (default: none)")


def workspace_and_policy(options: Namespace) -> tuple[str, Policy]:
    workspace = chosen_workspace(options.workspace)
    return workspace, Policy.discover(workspace, file=options.policy).merge(policy_of_flags(options))


def policy_of_flags(options: Namespace) -> Policy:
    variables = [entry.partition("=") for entry in options.env or ()]
    keys = {
        "sandbox": options.sandbox,
        "approval": options.ask_for_approval,
        "backend": options.backend,
        "image": options.image,
        "devices": options.device,
        "profile": options.profile,
        "ssh_agent": options.ssh_agent or None,
        "gpu": options.gpu or None,
        "env": {
            "pass": [name for name, equals, _ in variables if not equals],
            "set": {name: value for name, equals, value in variables if equals},
        },
        "filesystem": {key: getattr(options, key) for key in ("read", "write", "hide", "git")},
        "network": {"allow": options.allow_host},
        "limits": {key: getattr(options, key) for key in ("memory", "cpus", "pids", "disk", "timeout")},
    }
    return Policy(**{key: value for key, value in keys.items() if _is_given(value)})


def _is_given(value: object) -> bool:
    """With no keys at all, `Policy` does not load its readers."""
    return any(map(_is_given, value.values())) if isinstance(value, dict) else value not in (None, [])
