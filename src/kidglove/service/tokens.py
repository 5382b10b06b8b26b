"""A sandbox's tokens. Each is derived from the key that asked for it, and ends when the operator removes that key."""

import hashlib
import hmac

from kidglove.service.records import SandboxRecord
from kidglove.service.tenants import Tenants

_MARK_LENGTH = 16


class Tokens:
    """A token starts with a mark that stands for its key, so it can be checked without knowing its sandbox."""

    def __init__(self, secret: str, tenants: Tenants) -> None:
        self._secret = secret.encode()
        self._marks = {name: [self.mark(name, key) for key in tenant.keys] for name, tenant in tenants.by_name.items()}
        self._current = {mark for marks in self._marks.values() for mark in marks}

    def mark(self, tenant: str, key_hash: str) -> str:
        return self.derive(f"key {tenant} {key_hash}")[:_MARK_LENGTH]

    def marks(self, tenant: str) -> list[str]:
        return self._marks.get(tenant, [])

    def make(self, sandbox: str, purpose: str, mark: str = "") -> str:
        """Without a mark, it is of the kind that servers made before tokens had keys."""
        return mark + self.derive(f"{purpose}{mark} {sandbox}")

    def derive(self, text: str) -> str:
        return hmac.new(self._secret, text.encode(errors="replace"), hashlib.sha256).hexdigest()

    def all(self, record: SandboxRecord, purpose: str) -> list[str]:
        marks = [*self.marks(record.tenant), *[""] * self._takes_unmarked(record)]
        return [self.make(record.id, purpose, mark) for mark in marks]

    def accept(self, given: str, sandbox: str, purpose: str, record: SandboxRecord | None) -> bool:
        """`record` is None once the sandbox has ended, which only the holder of a token is told."""
        mark = given[:_MARK_LENGTH]
        if mark not in self._current:
            if record and not self._takes_unmarked(record):
                return False
            mark = ""
        return hmac.compare_digest(given.encode(errors="replace"), self.make(sandbox, purpose, mark).encode())

    def _takes_unmarked(self, record: SandboxRecord) -> bool:
        """Any of those keys may have made such a token, so the removal of any ends it."""
        return bool(record.old_keys) and self._current.issuperset(record.old_keys or ())
