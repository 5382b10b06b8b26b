"""What the operator sees: a log of JSON lines on standard error, Prometheus metrics, and the latest refusals."""

import json
import logging
import sys
import time
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_REMEMBERED_REFUSALS = 100
_LOGGED_A_SECOND = 50
_LONGEST_REASON = 500


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def log(event: str, *, level: str = "info", error: BaseException | None = None, **fields: object) -> None:
    """Of an `error`, only the type and places are written: its message could quote a request."""
    if error:
        places = [f"{each.filename}:{each.lineno}" for each in traceback.extract_tb(error.__traceback__)]
        fields |= {"type": type(error).__name__, "places": places}
    with suppress(OSError):
        sys.stderr.write(json.dumps({"time": timestamp(time.time()), "level": level, "event": event, **fields}) + "\n")
        sys.stderr.flush()


class _Ration:
    """For lines that a stranger can cause, who could otherwise fill the disk."""

    def __init__(self) -> None:
        self._second = self._taken = 0

    def take(self) -> bool:
        second = int(time.time())
        self._second, self._taken = second, self._taken + 1 if second == self._second else 1
        return self._taken <= _LOGGED_A_SECOND


class LibraryLog(logging.Handler):
    """Brings the warnings of uvicorn and asyncio into the same log."""

    def __init__(self) -> None:
        super().__init__()
        self._ration = _Ration()

    def emit(self, record: logging.LogRecord) -> None:
        if not self._ration.take():
            return
        error = record.exc_info[1] if record.exc_info else None
        message = record.getMessage().partition("\n")[0]
        log("library", level=record.levelname.lower(), error=error, source=record.name, message=message)


@dataclass(frozen=True)
class Refusal:
    time: float
    kind: str
    tenant: str | None
    sandbox: str | None
    reason: str  # It may quote a client or a sandbox.


class Telemetry:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.sandboxes = Gauge("kidglove_sandboxes", "Sandboxes now", ["tenant", "state"], registry=registry)
        self.snapshots = Gauge("kidglove_snapshots", "Snapshots now", ["tenant"], registry=registry)
        self.pool_ready = Gauge("kidglove_pool_ready", "Warm sandboxes", ["template"], registry=registry)
        self.requests = Counter("kidglove_requests", "Requests answered", ["route", "status"], registry=registry)
        self.start_seconds = Histogram("kidglove_start_seconds", "Time to create or resume", registry=registry)
        self._events = Counter("kidglove_events", "What happened to sandboxes", ["event"], registry=registry)
        self._refusals = Counter("kidglove_refusals", "What was refused", ["kind"], registry=registry)
        # By tenant, so that a flood of one's does not push out another's.
        self.recent_refusals: dict[str | None, deque[Refusal]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_REFUSALS))
        self._ration = _Ration()

    def event(self, event: str, tenant: str, **fields: Any) -> None:
        self._events.labels(event).inc()
        log(event, tenant=tenant, **fields)

    def refused(self, kind: str, reason: str, tenant: str | None = None, sandbox: str | None = None) -> None:
        """A flood is counted in full, and logged in part."""
        refusal = Refusal(time.time(), kind, tenant, sandbox, reason[:_LONGEST_REASON])
        self._refusals.labels(kind).inc()
        self.recent_refusals[tenant].append(refusal)
        if self._ration.take():
            log("refused", level="warning", kind=kind, tenant=tenant, sandbox=sandbox, reason=refusal.reason)
