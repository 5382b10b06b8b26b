"""What the service knows of each sandbox and snapshot. The fields are what the database keeps."""

import base64
import secrets
from dataclasses import dataclass, field
from typing import Any

ID_LENGTH = 20


def new_id() -> str:
    """100 random bits, and fit for a host name."""
    return base64.b32encode(secrets.token_bytes(ID_LENGTH)).decode().lower()[:ID_LENGTH]


@dataclass(frozen=True)
class Defaults:
    """What a built template gives its sandboxes besides files. Their snapshots pass it on."""

    user: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    start: str | None = field(default=None, repr=False)
    ready: str | None = field(default=None, repr=False)


@dataclass
class SandboxRecord:
    id: str
    tenant: str
    template: str
    alias: str  # what it was asked for as: a template, or a snapshot
    started: float = 0
    ends: float = 0
    metadata: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    memory: int | None = None
    cpus: int | None = None
    policy: dict[str, Any] | None = None  # what `Sandbox(server=..., policy=...)` took away
    defaults: Defaults = field(default_factory=Defaults)
    # The marks of its tenant's keys when it was first read from an older database. Until then it is None.
    old_keys: list[str] | None = None
    # Its network
    has_internet: bool | None = None
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    is_public: bool = False
    host_mask: str | None = None
    # Pausing
    pauses_on_timeout: bool = False
    timeout_keeps_memory: bool = True
    resumes_on_use: bool = False
    retention: int | None = None
    stored: str | None = None  # the key of its latest pause, which is kept while it runs again
    stored_has_memory: bool = False
    lost_processes: str | None = None  # why its latest pause's processes are gone, unless it is frozen
    paused: float = 0
    was_drained: bool = False  # paused because the server stopped, which nobody asked for
    # A repeated create
    idempotency_key: str | None = None
    request_digest: str | None = None

    @property
    def deleted_at(self) -> float | None:
        """While it is paused."""
        if self.was_drained and not self.pauses_on_timeout:
            return self.ends
        return None if self.retention is None else self.paused + self.retention


@dataclass
class SnapshotRecord:
    id: str  # unique within its tenant
    tenant: str
    template: str
    sandbox: str
    stored: str
    started: float
    is_named: bool
    ends: float | None = None  # of one that lasts while its lease is renewed, and is never in the store
    defaults: Defaults = field(default_factory=Defaults)
    # A built template is a named snapshot with these. Its tags are records that share one key.
    build: str | None = None
    sizes: dict[str, Any] = field(default_factory=dict)
