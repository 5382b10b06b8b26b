"""Hosts. The sources' entries cover every port, as our denials do; our grants cover 80 and 443."""

from __future__ import annotations

from ipaddress import ip_network

from kidglove.integrations.importers.draft import Draft
from kidglove.policy.hosts import authority, bracketed
from kidglove.policy.network import WEB_PORTS
from kidglove.policy.network_values import host_rule


def granted(draft: Draft, place: str, text: str) -> str | None:
    """Return our spelling of a host that may be reached."""
    host = None if "/" in text else _spelled(text)  # a range is ours alone: to the sources it matches nothing
    if host is None or host.partition(":")[0] == "*" or (host.startswith("*.") and host.count(".") < 2):
        draft.note(place, "left out: it is neither a host nor *.DOMAIN")
        return None
    if host_rule(host, WEB_PORTS).ports == WEB_PORTS:
        draft.note(place.partition("[")[0], "a host without a port is allowed on ports 80 and 443 only")
    return host


def allow(draft: Draft, place: str, text: str) -> None:
    if host := granted(draft, place, text):
        draft.hosts.append(host)


def deny(draft: Draft, place: str, text: str) -> None:
    host = _spelled(text)
    if host is None:
        name = text.strip().split("://")[-1].partition("/")[0].rpartition("@")[2].partition(":")[0]
        if "*" in name or "?" in name or name.startswith("."):
            domain = name.replace("?", "*").rpartition("*")[2].partition(".")[2]
            name = f"*.{domain}"
        host = _spelled(name) or "*"
        draft.note(place, "denies more than the source: kidglove's hosts are a name, *.DOMAIN or *")
    draft.denied_hosts.append(host)


def deny_range(draft: Draft, place: str, text: str) -> None:
    try:
        found = ip_network(text.strip().replace("[", "").replace("]", ""), strict=False)
        draft.denied_hosts.append(host_rule(str(found), ()).host)
    except ValueError:
        raise ValueError(f'{place}: expected an address or a range such as "10.0.0.0/8"') from None


def _spelled(text: str) -> str | None:
    try:
        rule = host_rule(text, ())
    except ValueError:
        return None
    return authority(rule.host, rule.ports[0]) if rule.ports else bracketed(rule.host)
