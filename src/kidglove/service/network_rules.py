"""Network rules: a request's, which only narrow a template's, and those that keep sandboxes from the service. Pure."""

from collections.abc import Sequence
from functools import partial
from ipaddress import ip_address, ip_network

from kidglove.errors import KidgloveError
from kidglove.policy.hosts import LOOPBACK, WEB_PORTS, Narrowing, Rule, authority, is_address
from kidglove.policy.model import Policy
from kidglove.policy.network_values import host_rule
from kidglove.service.problems import Problem
from kidglove.service.records import SandboxRecord
from kidglove.text import excerpt

_EVERYTHING = Rule("*", ())
_ALL_TRAFFIC = ("0.0.0.0/0", "::/0")
_THIS_MACHINE = ("127.0.0.0/8", "0.0.0.0/8", "[::1]", "[::]")


def service_deny_rules(address: str, port: int) -> Policy:
    """Denials that keep sandboxes from the service, whatever else their policy allows."""
    if port not in WEB_PORTS:
        return Policy(network={"deny": [f"*:{port}"]})  # by whichever name or address, and through any proxy
    if ip_address(address).is_unspecified:
        raise KidgloveError(f"on port {port}, give --host one address, so that sandboxes can be kept from it")
    return Policy(network={"deny": [authority(address, port), *(f"{each}:{port}" for each in _THIS_MACHINE)]})


def narrowing_of(record: SandboxRecord) -> Narrowing:
    """As at E2B, `allow_out` wins over `deny_out`. By itself it is the whole list."""
    rule = partial(_rule, may_have_port=record.policy is not None)
    exempt, deny = (tuple(map(rule, entries or ())) for entries in (record.allow_out, record.deny_out))
    if record.has_internet is False or (exempt and not deny):
        deny = (_EVERYTHING,)
    return Narrowing(deny, exempt)


def check(record: SandboxRecord, allowed: Sequence[Rule]) -> None:
    """The proxy would never let more through than the template does. This says so at once, and not at first use."""
    for wanted in narrowing_of(record).exempt:
        if wanted != _EVERYTHING and not any(_overlap(wanted, rule) for rule in allowed):
            raise Problem(403, f"the template {record.template} does not allow {wanted}, and a request cannot widen it")


def _rule(entry: str, may_have_port: bool) -> Rule:
    if entry.strip() in _ALL_TRAFFIC:
        return _EVERYTHING
    try:
        rule = host_rule(entry, ())
        if rule.ports and not may_have_port:
            raise ValueError("give a name, an address or a range, without a port")
    except ValueError as problem:
        raise Problem(400, f"the network rule {excerpt(entry)}: {problem}") from None
    return rule


def _overlap(one: Rule, other: Rule) -> bool:
    if "*" in (one.host, other.host):
        return True
    if all("/" in rule.host or is_address(rule.host) for rule in (one, other)) and other.host not in LOOPBACK:
        return ip_network(one.host).overlaps(ip_network(other.host))
    return one.has_host(other.host) or other.has_host(one.host)
