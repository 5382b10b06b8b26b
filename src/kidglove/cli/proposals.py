"""From a logged refusal to the policy entry that would lift it.

A sandbox chose every name here, perhaps in the hope of being granted it. So an entry is judged afresh, and
anything in doubt carries a warning.
"""

from __future__ import annotations

import os
import re

from kidglove import Policy, PolicyError
from kidglove.cli.audit_records import Entry
from kidglove.host import system
from kidglove.network import address_kinds
from kidglove.network.traffic_rules import Refusal, Rules
from kidglove.policy.hosts import Network, Rule, bracketed, is_address, is_loopback, split_authority
from kidglove.policy.layering import FULL_ACCESS, READ_ONLY
from kidglove.policy.paths import config_folder, is_within, normalise, real_home, state_folder
from kidglove.policy.patterns import Pattern
from kidglove.record import Record
from kidglove.text import shell_word
from kidglove.workspace import secrets

_PATH_FIX = re.compile(r"--(read|write) ('(?:[^']|'\\'')*'|[^\s']+?)(, .*)?", re.DOTALL)
# Any other reason means that kidglove masked or locked the path on purpose.
_MERELY_OUTSIDE = ("it is outside the sandbox", "it is outside the workspace")
_LOCAL_DOMAINS = (".internal", ".local", ".localhost", ".localdomain", ".lan", ".home.arpa")


class Proposal(Record):
    table: str
    key: str
    value: str
    warning: str | None = None


class Refused(Record):
    """The fields of a denial that decide what is proposed."""

    kind: str
    target: str
    reason: str
    fix: str
    grant: str
    setup: bool

    @classmethod
    def of(cls, entry: Entry) -> Refused:
        texts = [entry.get(name) for name in ("kind", "target", "reason", "fix", "grant")]
        kind, target, reason, fix, grant = (text if isinstance(text, str) else "" for text in texts)
        return cls(kind, target, reason, fix, grant, entry.get("setup") is True)


def propose(refused: Refused, policy: Policy, workspace: str) -> Proposal | None:
    """None if no entry would help, or if the policy already allows it or explicitly denies it."""
    if policy.sandbox == FULL_ACCESS:
        return None
    if refused.kind == "network":
        return _host(refused, policy.network)
    if refused.fix == "--git commit":
        is_open = policy.filesystem.git is None and policy.sandbox != READ_ONLY
        return Proposal("filesystem", "git", "commit") if is_open else None
    return _path(refused, policy, workspace)


def _host(refused: Refused, network: Network) -> Proposal | None:
    try:
        host, port = split_authority(refused.grant, 0)  # one host: no wildcard, range or preset
    except ValueError:
        return None
    entry = f"{bracketed(host)}:{port}" if port else bracketed(host)
    port = port or (80 if refused.target.endswith(":80") else 443)
    already_allowed = _admits(network, host, port, setup=refused.setup)
    if already_allowed or not _admits(Network(allow=(Rule(host, (port,)),), deny=network.deny), host, port):
        return None
    return Proposal("network", "setup" if refused.setup else "allow", entry, _host_warning(host))


def _admits(network: Network, host: str, port: int, *, setup: bool = False) -> bool:
    rules = Rules(network)
    rules.setup = setup
    try:
        rules.admit(host, port)
    except Refusal:
        return False
    return True


def _host_warning(host: str) -> str | None:
    if is_loopback(host):
        return "this is a service on your own machine"
    if is_address(host):
        kind = address_kinds.classify(host)
        return None if kind == address_kinds.PUBLIC else f"this is a {kind} address"
    return "this name is of a private network" if "." not in host or host.endswith(_LOCAL_DOMAINS) else None


def _path(refused: Refused, policy: Policy, workspace: str) -> Proposal | None:
    match = _PATH_FIX.fullmatch(refused.fix)
    if not match or (match[1] == "write" and policy.sandbox == READ_ONLY):
        return None
    key, word = match[1], match[2]
    # Quoting has escaped any control characters, which the target still has.
    path = next((each for each in _with_parents(refused.target) if shell_word(each) == word), None)
    path = path or (word[1:-1].replace("'\\''", "'") if word.startswith("'") else word)
    if not _is_valid(path):
        return None
    files, real = policy.filesystem, os.path.realpath(path)
    forbidding = files.hide + (files.protect if key == "write" else ())
    if _covers(forbidding, path, workspace) or _covers(forbidding, real, workspace):
        return None
    granted = [os.path.realpath(each) for each in files.write + (files.read if key == "read" else ())]
    if refused.reason not in _MERELY_OUTSIDE:  # Only its exact name lifts a mask or lock.
        return None if real in granted else Proposal("filesystem", key, path, f"guarded, as {refused.reason}")
    if any(is_within(real, folder) for folder in granted):
        return None
    return Proposal("filesystem", key, path, _path_warning(key, path, real))


def _is_valid(path: str) -> bool:
    try:
        path.encode()  # TOML has no way to write other bytes than UTF-8.
        Policy(filesystem={"read": [path]})
    except (UnicodeError, PolicyError):
        return False
    return path == normalise(path)


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) or "/" for length in range(len(parts), 0, -1)]


def _covers(patterns: tuple[Pattern, ...], path: str, workspace: str) -> bool:
    return any(pattern.at(workspace).matches(each) for pattern in patterns for each in _with_parents(path))


def _path_warning(key: str, path: str, real: str) -> str | None:
    home = os.path.realpath(real_home())
    folder, name = os.path.split(real)
    if is_within(home, real) or real in ("/home", "/root") or folder == "/home":
        return "this holds a whole home"
    if any(is_within(own, real) or is_within(real, own) for own in (state_folder(), os.path.realpath(config_folder()))):
        return "this holds kidglove's own settings or records"
    if "/." in real or secrets.is_suspect(os.path.basename(folder), name):
        return "this may hold secrets, or settings that programs act on"
    if system.is_special(real) or system.is_system(real) or system.holds_system_folder(real):
        return "this is part of the system"
    if folder == "/" or real == "/var/tmp" or is_within(real, "/run"):
        return "other programs keep their files or sockets here"
    programs = [os.path.realpath(entry) for entry in os.environ.get("PATH", "").split(":") if entry.startswith("/")]
    if key == "write" and any(is_within(entry, real) or is_within(real, entry) for entry in programs):
        return "the host runs programs from here"
    if real != path:
        return f"this is a link to {real}"
    return None if os.path.exists(real) else "this does not exist, so a sandbox would not start"
