"""What kind of place an address is.

The table is our own because `ipaddress.is_global` is true of multicast, and of loopback wrapped in NAT64 or 6to4.
"""

from __future__ import annotations

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

PUBLIC, LOOPBACK, METADATA = "public", "loopback", "metadata"

# The first kind that fits wins.
_TABLE = {
    METADATA: (
        *("169.254.169.254", "fd00:ec2::254"),  # most clouds
        *("169.254.170.2", "169.254.170.23", "fd00:ec2::23"),  # the credentials of ECS tasks and EKS pods
        *("fd20:ce::254", "fd00:c1::a9fe:a9fe", "fe80::a9fe:a9fe"),  # Google, Oracle and OpenStack over IPv6
        "100.100.100.200",  # Alibaba
        "168.63.129.16",  # Azure, in public space
        "169.254.0.23",  # Tencent
        "192.0.0.192",  # Oracle
    ),
    LOOPBACK: ("127.0.0.0/8", "::1"),
    "link-local": ("169.254.0.0/16", "fe80::/10"),
    "private": ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7", "fec0::/10"),
    "reserved": (
        "0.0.0.0/8",  # Linux takes 0.0.0.0 to mean this machine
        *("192.0.0.0/24", "192.88.99.0/24", "2001::/23"),  # protocol assignments
        "198.18.0.0/15",  # benchmarking
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20"),  # documentation
        "224.0.0.0/3",  # multicast, future use and broadcast
        *("::/3", "4000::/2", "8000::/1"),  # all but global unicast
    ),
}
_RANGES = {kind: [ip_network(cidr) for cidr in cidrs] for kind, cidrs in _TABLE.items()}
_ENDING_IN_IPV4 = [IPv6Network(cidr) for cidr in ("::ffff:0:0/96", "::/96", "64:ff9b::/96", "64:ff9b:1::/96")]
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")


def classify(address: str) -> str:
    """Return "public", "loopback", "private", "link-local", "metadata" or "reserved"."""
    ends = [ip_address(each) for each in embedded(address) or [address.partition("%")[0]]]
    for kind, ranges in _RANGES.items():
        if any(end in cidr for end in ends for cidr in ranges):
            return kind
    return PUBLIC


def embedded(address: str) -> list[str]:
    """Return the IPv4 addresses that packets for an IPv6 address may end up at."""
    outer = ip_address(address)
    if not isinstance(outer, IPv6Address) or int(outer) <= 1:
        return []
    packed = outer.packed
    if any(outer in cidr for cidr in _ENDING_IN_IPV4):
        return [str(IPv4Address(packed[12:]))]
    if outer in _LOCAL_NAT64:
        # The site chooses a prefix of 48, 56, 64 or 96 bits, and byte 8 is always skipped (RFC 6052).
        rest = packed[:8] + packed[9:]
        return [str(IPv4Address(rest[start : start + 4])) for start in (6, 7, 8, 11)]
    return [str(inner) for inner in outer.teredo or (outer.sixtofour,) if inner is not None]


def singles_out(cidr: str, address: str) -> bool:
    """Whether a range was plainly meant to open up this address, rather than just happening to hold it.

    It must be the address itself, or lie wholly within non-public space of the same kind. Metadata takes the former.
    """
    named, kind = ip_network(cidr), classify(address)
    if ip_address(address) not in named:
        return False
    if named.num_addresses == 1:
        return True
    if kind in (PUBLIC, METADATA) or embedded(address):
        return False
    return any(_is_within(named, space) for space in _RANGES[kind])


def _is_within(inner: IPv4Network | IPv6Network, outer: IPv4Network | IPv6Network) -> bool:
    return inner.network_address in outer and inner.broadcast_address in outer
