"""What an owner tells the proxy about one sandbox."""

from __future__ import annotations

from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.plan import Wiring
    from kidglove.host.audit import Log
    from kidglove.network.injection import Secret
    from kidglove.network.parent import Parents
    from kidglove.policy.network import Credential, Narrowing, Network, Rule


class Settings(Record):
    network: Network
    credentials: tuple[Credential, ...]
    secrets: tuple[Secret, ...]
    wiring: Wiring
    log: Log
    parents: Parents
    trusted_file: str | None  # the owner's SSL_CERT_FILE
    trusted_folder: str | None  # and SSL_CERT_DIR
    setup: bool = False
    granted: tuple[Rule, ...] = ()
    narrowing: Narrowing | None = None
