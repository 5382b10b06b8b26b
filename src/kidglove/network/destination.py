"""Where a connection is going, and the ways in which it can fail to get there."""

from __future__ import annotations

from kidglove.network.traffic_rules import Refusal
from kidglove.network.wiring import PROXY
from kidglove.policy.hosts import LOOPBACK, authority, normalise_host, split_authority
from kidglove.record import Record


class Destination(Record):
    host: str  # normalised, once
    port: int
    tls: bool = False  # whether the proxy itself speaks TLS to it

    @classmethod
    def parse(cls, text: bytes, default_port: int | None, *, tls: bool = False) -> Destination:
        try:
            return cls(*split_authority(text.decode(), default_port), tls)
        except ValueError:
            raise Malformed from None

    @classmethod
    def of(cls, host: str, port: int) -> Destination:
        """`host` holds raw bytes, as Latin-1."""
        try:
            if not port:
                raise ValueError
            return cls(normalise_host(host.encode("latin-1").decode()), port)
        except ValueError:
            raise Malformed from None

    def is_host(self, host: str) -> bool:
        return host == self.host or {host, self.host} <= set(LOOPBACK)

    def __str__(self) -> str:
        return authority(self.host, self.port)


class Malformed(Refusal):
    """A name that the rules and a resolver might read differently."""

    def __init__(self) -> None:
        super().__init__("the host or port is malformed", "write a plain name or address")


class Unreachable(Exception):
    """The policy allows it, but it did not work. The message holds nothing that the server sent."""


# On macOS each sandbox's listener has a port of the host's in place of PROXY's. The proxy notes those that are open.
other_proxy_ports: set[int] = set()


def is_proxy(destination: Destination) -> bool:
    is_its_port = destination.port == PROXY.number or destination.port in other_proxy_ports
    return is_its_port and destination.is_host(PROXY.address)
