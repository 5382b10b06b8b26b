"""What a look at the shared folders yields."""

from __future__ import annotations

from kidglove.record import Record


class Restriction(Record):
    """Why a path is masked or locked, and how the user can lift that."""

    reason: str
    fix: str
    content: bytes | None = None  # for a mask: what is shown instead, if anything


class Quarantined(Record):
    path: str
    moved_to: str
    restriction: Restriction
