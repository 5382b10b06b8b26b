"""Who is asking, and whether they ask too often."""

from __future__ import annotations

import hashlib
import secrets
import time
from dataclasses import replace

from kidglove import KidgloveError
from kidglove.service.config import Tenant

DEFAULT = "default"


def new_key() -> str:
    """In the form that older versions of E2B's SDK insist on."""
    return f"e2b_{secrets.token_hex(20)}"


def hashed(key: str) -> str:
    """A key is random and long, so a slow hash would add nothing."""
    return f"sha256:{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()}"


class Tenants:
    """`own_key` is one more key of the tenant `default`, which is an operator unless the file defines it."""

    def __init__(self, tenants: dict[str, Tenant], own_key: str | None) -> None:
        self.by_name = dict(tenants)
        if own_key:
            default = tenants.get(DEFAULT, Tenant(DEFAULT, operator=True))
            self.by_name[DEFAULT] = replace(default, keys=(*default.keys, hashed(own_key)))
        self._by_hash: dict[str, Tenant] = {}
        for tenant in self.by_name.values():
            for key in tenant.keys:
                if (other := self._by_hash.setdefault(key, tenant)) is not tenant:
                    raise KidgloveError(f"the tenants {other.name} and {tenant.name} share a key: give each its own")
        if not self._by_hash:
            raise KidgloveError(
                "the service never runs without a key: make one with `kidglove serve --new-key`, and put it in"
                " KIDGLOVE_API_KEY or its hash in the file of --config"
            )
        self._allowances: dict[str, tuple[float, float]] = {}

    def with_key(self, key: str) -> Tenant | None:
        return self._by_hash.get(hashed(key))

    def take_turn(self, tenant: Tenant, kind: str) -> bool:
        """A bucket for each kind of request, which holds one second's worth."""
        now, name = time.monotonic(), f"{tenant.name} {kind}"
        left, then = self._allowances.get(name, (tenant.rate, now))
        left = min(tenant.rate, left + (now - then) * tenant.rate)
        self._allowances[name] = (left - 1 if left >= 1 else left), now
        return left >= 1
