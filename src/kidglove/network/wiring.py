"""How programs in a sandbox find the proxy, by its variables or by DNS, and what the proxy is told of the sandbox."""

from __future__ import annotations

from kidglove.core.plan import DATAGRAMS, HOST_NAME, LISTENER, Port, Wiring
from kidglove.policy.hosts import Network, direct_routes, is_loopback
from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.host.audit import Log
    from kidglove.network.injection import Secret, SourceSetting
    from kidglove.network.parent import Parents
    from kidglove.policy.hosts import Credential, Narrowing, Rule

PROXY = Port(LISTENER, "127.0.0.1", 29128)  # HTTP and SOCKS5. Few servers want this port, and it is never ephemeral.
RESOLVER = Port(DATAGRAMS, "127.0.0.1", 53)
PROXY_URL = f"http://{PROXY.address}:{PROXY.number}"
ROUTES = "/to/"  # a base URL is PROXY_URL + ROUTES + its variable's name
# Allowed names resolve to these, which are set aside for benchmarks and lead nowhere real.
NAME_POOL = "198.18.0.1/15"

# ALL_PROXY does not say socks5: httpx refuses to start with that unless an extra is installed.
_PROXY_VARIABLES = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), PROXY_URL),
    "NO_PROXY": f"localhost,127.0.0.1,::1,0.0.0.0,{HOST_NAME}",
}
PROXY_VARIABLES = _PROXY_VARIABLES | {name.lower(): value for name, value in _PROXY_VARIABLES.items()}
# The most that glibc accepts. By default it would give up on a lookup that awaits approval after 10 s.
SLOW_RESOLVER = {"RES_OPTIONS": "timeout:30 attempts:5"}
# The proxy asks the client about an entry for `network.allow`. The answer is YES or NO, and that entry again.
YES, NO = b"+", b"-"
LONGEST_MESSAGE = 512


def wiring_for(network: Network) -> Wiring:
    listeners, local_networks = [PROXY, RESOLVER], []
    for addresses, port in direct_routes(network):
        if addresses in ("127.0.0.1", "::1"):
            listeners += [Port(LISTENER, loopback, port) for loopback in ("127.0.0.1", "::1")]
            continue
        every_address = "::" if ":" in addresses else "0.0.0.0"
        listeners.append(Port(LISTENER, every_address if "/" in addresses else addresses, port))
        if not addresses.startswith("127."):
            local_networks.append(addresses)
    return Wiring(
        listeners=tuple(dict.fromkeys(listeners)),
        local_networks=tuple(dict.fromkeys(local_networks)),
        name_pool=NAME_POOL,  # even if nothing is allowed yet: a name may be granted later
    )


def loopback_listeners(rules: tuple[Rule, ...]) -> set[Port]:
    """Those that need no route, and so can be added to a running sandbox."""
    listeners = wiring_for(Network(allow=rules)).listeners
    return {port for port in listeners if is_loopback(port.address)} - {PROXY, RESOLVER}


class ProxySettings(Record):
    """What a client tells the proxy about one sandbox."""

    network: Network
    credentials: tuple[Credential, ...]
    secrets: tuple[Secret, ...]
    wiring: Wiring
    log: Log
    parents: Parents
    trusted_file: str | None  # the client's SSL_CERT_FILE
    trusted_folder: str | None  # and SSL_CERT_DIR
    added_roots: bytes
    source_setting: SourceSetting
    inspects: bool
    refusals_file: str | None = None
    authority_key: bytes = b""  # of the proxy that this one replaces
    restarts: int = 0
    setup: bool = False
    granted: tuple[Rule, ...] = ()
    narrowing: Narrowing | None = None

    def __repr__(self) -> str:
        return "ProxySettings(...)"
