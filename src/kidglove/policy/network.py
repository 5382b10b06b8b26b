"""The [network] and [credentials] tables, once checked. What they decide is in `network/traffic_rules.py`."""

from __future__ import annotations

from collections.abc import Sequence

from kidglove.policy.hosts import LOOPBACK, authority, bracketed, is_address
from kidglove.policy.units import format_size
from kidglove.record import Record

WEB_PORTS = (80, 443)


class Rule(Record):
    host: str  # a normalised name, `*.domain`, `*`, an address or a CIDR range
    ports: tuple[int, ...] = WEB_PORTS  # empty, which only a denial can be, is every port
    methods: tuple[str, ...] = ()  # empty is "not stated": the reader refuses an empty list
    paths: tuple[str, ...] = ()
    upload: int | None = None  # bytes

    def limits_requests(self) -> bool:
        return bool(self.methods or self.paths)

    def names_addresses(self) -> bool:
        return "/" in self.host or self.host in LOOPBACK or is_address(self.host)

    def has_port(self, port: int) -> bool:
        return not self.ports or port in self.ports

    def has_host(self, host: str) -> bool:
        """Compare a normalised host with the pattern, whatever kind of address it may be."""
        spellings = LOOPBACK if host in LOOPBACK else (host,)
        if self.host == "*" or self.host in spellings:
            return True
        if self.host.startswith("*."):
            return host.endswith(self.host[1:])
        if "/" not in self.host:
            return False
        from ipaddress import ip_address, ip_network

        return any(is_address(each) and ip_address(each) in ip_network(self.host) for each in spellings)

    def __str__(self) -> str:
        if self.ports in ((), WEB_PORTS):
            place = bracketed(self.host)
        else:
            place = ", ".join(authority(self.host, port) for port in self.ports)
        limits = [f"{name} {' '.join(words)}" for name in ("methods", "paths") if (words := getattr(self, name))]
        if self.upload is not None:
            limits.append(f"upload {format_size(self.upload)}")
        return f"{place} ({'; '.join(limits)})" if limits else place


class Network(Record):
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    setup: tuple[Rule, ...] = ()  # allowed only during the setup phase
    private: tuple[str, ...] = ()  # CIDR ranges that allowed names may resolve to
    resolve: tuple[tuple[str, str], ...] = ()  # (name, address)


class Narrowing(Record):
    """A second check after the policy's, so it only takes away: what `deny` matches is refused, unless `spare` does."""

    deny: tuple[Rule, ...] = ()
    spare: tuple[Rule, ...] = ()


class Credential(Record):
    name: str  # the variable that holds the placeholder
    hosts: tuple[Rule, ...]  # where the real value may go; this allows nothing by itself
    from_env: str | None = None  # exactly one of the three sources is set
    from_file: str | None = None
    from_command: tuple[str, ...] | None = None
    header: tuple[str, str] | None = None  # a name, and a value in which {} stands for the secret
    basic_user: str | None = None
    base_urls: tuple[tuple[str, str], ...] = ()  # (variable, URL with its port and no trailing slash)
    other_keys: str = "refuse"

    def is_for(self, host: str, port: int) -> bool:
        return any(rule.has_port(port) and rule.has_host(host) for rule in self.hosts)

    def __repr__(self) -> str:
        # People paste the secret itself into the other fields, and reprs end up in logs.
        return f"Credential(name={self.name!r}, hosts={self.hosts!r}, ...)"


def may_inspect(network: Network, credentials: Sequence[Credential]) -> bool:
    """Whether any connection could need its TLS opened, so that the sandbox must trust the proxy's CA."""
    return bool(credentials) or any(rule.limits_requests() for rule in network.allow + network.deny + network.setup)


def direct_routes(network: Network) -> list[tuple[str, int]]:
    """Return each (address or CIDR range, port) that a program may dial without looking up a name."""
    routes = (
        ("127.0.0.1" if rule.host == "localhost" else rule.host, port)
        for rule in network.allow + network.setup
        if rule.names_addresses()
        for port in rule.ports
    )
    return list(dict.fromkeys(routes))
