"""How programs in a sandbox find the proxy, by its variables or by DNS, and what the proxy is told of the sandbox."""

from __future__ import annotations

import os

from kidglove.core.plan import DATAGRAMS, HOST_NAME, LISTENER, Port, Wiring
from kidglove.host.untrusted_paths import read_regular
from kidglove.policy.hosts import Network, direct_routes, is_loopback
from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.host.audit import Log
    from kidglove.network.injection import Secret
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
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
    "npm_config_cafile",  # A `cafile` in any npmrc would otherwise make npm ignore NODE_EXTRA_CA_CERTS.
)
# The proxy asks the client about an entry for `network.allow`. The answer is YES or NO, and that entry again.
YES, NO = b"+", b"-"
LONGEST_MESSAGE = 512
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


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


def added_authorities(bundle: bytes) -> list[bytes]:
    """Those of a trust bundle that are not the system's, each as one line of Base64."""
    system = b"".join(next(filter(None, map(read_regular, _SYSTEM_BUNDLES)), b"").split())
    bodies = (b"".join(block.partition(_END)[0].split()) for block in bundle.split(_BEGIN)[1:])
    return [body for body in bodies if body not in system]


def trust_bundle(our_authority: bytes) -> bytes:
    """What the host trusts, and our CA. Only certificates are copied: such a file may also hold a key."""
    chosen = os.environ.get("SSL_CERT_FILE", "")
    if not (our_authority or (chosen and chosen not in _SYSTEM_BUNDLES)):
        return b""
    system = next(filter(None, map(read_regular, _SYSTEM_BUNDLES)), b"")
    text = system + (read_regular(chosen) or b"") + our_authority
    bodies = dict.fromkeys(block.partition(_END)[0] for block in text.split(_BEGIN)[1:] if _END in block)
    return b"".join(_BEGIN + body + _END + b"\n" for body in bodies)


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
    setup: bool = False
    granted: tuple[Rule, ...] = ()
    narrowing: Narrowing | None = None
