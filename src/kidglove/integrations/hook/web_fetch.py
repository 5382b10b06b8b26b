"""Claude Code's WebFetch runs on the host. Its URL is put to the rules that the sandbox's proxy uses."""

import re

from kidglove.integrations.hook.event import ALLOW, ASK, DENY, Decision
from kidglove.network.traffic_rules import Refusal, Rules
from kidglove.policy.hosts import split_authority
from kidglove.policy.layering import FULL_ACCESS, NEVER
from kidglove.policy.model import Policy, Rule

# Only what JavaScript's parser cannot read differently: no user name, backslash, space or escape in the host.
_URL = re.compile(r"(https?)://([a-z0-9._:\[\]-]+)([/?][^\\\s\x00-\x1f#]*)?(?:#.*)?", re.IGNORECASE | re.ASCII)


def judge_fetch(url: str, policy: Policy, saved_hosts: tuple[str, ...]) -> Decision | None:
    if policy.sandbox == FULL_ACCESS:
        return None
    try:
        host, ports, target = _parse(url)
    except ValueError:
        return Decision(DENY, "write the URL plainly, as https://HOST[:PORT]/PATH in ASCII, with no user name")
    rules = Rules(policy.merge(Policy(network={"allow": list(saved_hosts)})).network)
    refusals = []
    for port in ports:
        try:
            rules.check_request(host, port, "GET", target)
        except Refusal as refusal:
            refusals.append(refusal)
    if not refusals:
        return Decision(ALLOW, f"network.allow lists {host}")
    refused = min(refusals, key=lambda each: each.grant is not None)
    if refused.grant and policy.approval != NEVER and not _is_denied(policy, host, ports, target):
        return Decision(ASK, refused.reason)
    return Decision(DENY, refused.reason, refused.fix)


def _parse(url: str) -> tuple[str, set[int], str]:
    parts = _URL.fullmatch(url)
    if parts is None:
        raise ValueError
    scheme, authority, target = parts.groups("/")
    host, port = split_authority(authority, 443 if scheme.lower() == "https" else 80)
    # Claude Code turns http into https.
    return host, {port, 443} if port == 80 else {port}, target if target.startswith("/") else f"/{target}"


def _is_denied(policy: Policy, host: str, ports: set[int], target: str) -> bool:
    """An unlisted host is refused before its path is looked at, and a yes must not get past a denied path."""
    rules = Rules(policy.network._replace(allow=(Rule(host, tuple(ports)),)))
    try:
        for port in ports:
            rules.check_request(host, port, "GET", target)
    except Refusal:
        return True
    return False
