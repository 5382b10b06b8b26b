"""The control plane's lists, with their filters and pages."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service.problems import Problem
from kidglove.service.records import SandboxRecord, SnapshotRecord
from kidglove.service.service import Service
from kidglove.service.web import access, sandbox_options, views

_PAGE, _LARGEST_PAGE = 100, 1000
_STATES = {"running", "paused"}

R = TypeVar("R", SandboxRecord, SnapshotRecord)


def whole_number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not re.fullmatch("-?[0-9]{1,15}", text):
        raise Problem(400, f"{name} must be a whole number")
    return None if text is None else int(text)


async def _sandboxes(service: Service, request: Request) -> Response:
    tenant, query = access.tenant_of(service, request), request.query_params
    states = {state for each in query.getlist("state") for state in each.split(",")} or _STATES
    if not states <= _STATES:
        raise Problem(400, "state must be running, paused or both")
    # The SDK escapes each name and value once more than a query needs.
    metadata = {unquote(name): unquote(value) for name, value in parse_qsl(query.get("metadata", ""), True)}
    after, template = _moment(query.get("startedAfter")), query.get("template")
    found = [
        managed.record
        for managed in service.of(tenant)
        if views.state(managed) in states
        and metadata.items() <= managed.record.metadata.items()
        and managed.record.started >= after
        and template in (None, managed.record.template, managed.record.alias)
    ]
    return _page(request, found, lambda record: views.listed(service, service.sandboxes[record.id]))


async def _snapshots(service: Service, request: Request) -> Response:
    tenant, query = access.tenant_of(service, request), request.query_params
    found = [
        each
        for each in service.snapshots.values()
        if each.tenant == tenant.name and query.get("sandboxID") in (None, each.sandbox)
    ]
    if name := query.get("name"):
        wanted = sandbox_options.snapshot_id(name, tenant) or ""
        width = None if ":" in name else wanted.find(":") + 1  # Without a tag, every tag matches.
        found = [each for each in found if wanted and each.id[:width] == wanted[:width]]
    return _page(request, found, views.snapshot)


def _page(request: Request, records: list[R], view: Callable[[R], views.View]) -> Response:
    """The token is the last item's place in the order, so nothing is skipped when others come and go."""
    query, limit = request.query_params, whole_number(request, "limit")
    if query.get("order", "desc") not in ("asc", "desc") or (limit is not None and limit < 1):
        raise Problem(400, "order must be asc or desc, and limit at least 1")
    limit, ascends = min(limit or _PAGE, _LARGEST_PAGE), query.get("order") == "asc"
    places = {f"{round(record.started * 1e6):020}-{record.id}": record for record in records}
    token = query.get("nextToken")
    left = [place for place in places if not token or (place > token if ascends else place < token)]
    left.sort(reverse=not ascends)
    headers = {"X-Next-Token": left[limit - 1]} if len(left) > limit else {}
    return JSONResponse([view(places[place]) for place in left[:limit]], headers=headers)


def _moment(text: str | None) -> float:
    try:
        moment = datetime.fromisoformat(text or "1970-01-01")
        # A record's time is shown rounded to the microsecond, and must still match itself.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - 1e-6
    except (ValueError, OverflowError):
        raise Problem(400, "startedAfter must be a time such as 2026-01-31T12:00:00Z") from None


ROUTES = [("GET", "/v2/sandboxes", _sandboxes), ("GET", "/snapshots", _snapshots)]
