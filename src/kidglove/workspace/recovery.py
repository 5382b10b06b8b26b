"""Sweeping up after a client that was killed, whose sandbox may have had a last unwatched moment."""

from __future__ import annotations

import os

from kidglove.host import sessions
from kidglove.host.shares import Share
from kidglove.policy.paths import is_within, write_atomically
from kidglove.policy.patterns import Pattern
from kidglove.workspace.file_rules import Rules
from kidglove.workspace.scan import Scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from kidglove.workspace.file_rules import Quarantined

_VERSION = 1
_FILE = "journal.json"


class Journal:
    """Which protected paths are the host's own, so that a later process can tell which are not."""

    def __init__(self, session: sessions.Session) -> None:
        self._session = session
        self._written: dict[str, Any] = {}

    def note(self, scan: Scan) -> None:
        rules = scan.rules
        writable = [share.source for share in scan.shares if share.writable]
        record = {
            "version": _VERSION,
            "started_ns": scan.started_ns,
            "writable": writable,
            "scanned": [index.root for index in scan.indexes if index.root in writable],
            "protected_names": sorted(rules.protected_names),
            "protect": [[pattern.anchor, pattern.glob] for pattern in rules.protect],
            "hide": [[pattern.anchor, pattern.glob] for pattern in rules.hide],
            "granted": sorted(rules.writable),
            "read_only": list(rules.read_only),
            "git_commit": rules.git_commit,
            "hooks_path": rules.hooks_path,
            "host_paths": scan.locks.host_paths,
            "reserved": sorted(scan.locks.reserved),
        }
        if writable and record != self._written:
            import json

            write_atomically(f"{self._session.folder}/{_FILE}", json.dumps(record).encode())
            self._written = record


def sweep(near: Sequence[str] | None = None) -> tuple[int, list[Quarantined]]:
    """Clear away abandoned sessions and count them. With `near`, leave those of other folders for later."""
    cleared, found = 0, []
    for session in sessions.abandoned():
        record = _read(f"{session.folder}/{_FILE}")
        if record:
            if record["version"] > _VERSION or not _concerns(record["writable"], near):
                continue
            found += _set_aside_new_paths(record)
        session.remove()
        cleared += 1
    return cleared, found


def has_journal(session: sessions.Session) -> bool:
    return os.path.exists(f"{session.folder}/{_FILE}")


def _read(path: str) -> dict[str, Any] | None:
    import json

    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("version"), int) else None


def _concerns(folders: list[str], near: Sequence[str] | None) -> bool:
    if near is None or not any(map(os.path.exists, folders)):
        return True
    return any(is_within(one, other) or is_within(other, one) for one in folders for other in near)


def _set_aside_new_paths(record: dict[str, Any]) -> list[Quarantined]:
    rules = Rules(
        protected_names=frozenset(record["protected_names"]),
        protect=tuple(Pattern(*pair) for pair in record["protect"]),
        hide=tuple(Pattern(*pair) for pair in record["hide"]),
        writable=frozenset(record["granted"]),
        read_only=tuple(record.get("read_only", ())),
        git_commit=record["git_commit"],
        hooks_path=record["hooks_path"],
    )
    scanned = [root for root in record["scanned"] if os.path.isdir(root) and os.path.realpath(root) == root]
    scan = Scan(rules, [Share(path, path, writable=True) for path in record["writable"]], scanned, ())
    try:
        scan.started_ns = record["started_ns"]
        scan.locks.restore(record["host_paths"], record["reserved"])
        scan.take(sandbox_active=True)
        return scan.take_quarantined() + scan.vet_new_repositories()
    finally:
        scan.close()
