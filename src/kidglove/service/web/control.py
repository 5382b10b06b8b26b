"""The control plane: what a tenant's key can do to a sandbox."""

import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service import network_rules
from kidglove.service.config import BASE, Tenant
from kidglove.service.problems import Problem, not_found, unsupported
from kidglove.service.records import SandboxRecord, SnapshotRecord, new_id
from kidglove.service.runner import Gone
from kidglove.service.sandboxes import Managed, State, Usage
from kidglove.service.service import Service
from kidglove.service.web import access, builds, sandbox_options, views
from kidglove.service.web.connect import Endpoint
from kidglove.service.web.fields import Fields, read_body

_MOST_FORKS = 20
_BETWEEN_SAMPLES = 1.0

Action = Callable[[Service, Tenant, Managed, Fields], Awaitable[views.View | list[views.View] | None]]


async def _create(service: Service, request: Request) -> Response:
    tenant = access.tenant_of(service, request)
    body = await read_body(request)
    asked = Fields.parse(body)
    key, digest = request.headers.get("idempotency-key"), hashlib.sha256(body).hexdigest()
    if key and (earlier := next((each for each in service.of(tenant) if each.record.idempotency_key == key), None)):
        if earlier.record.request_digest != digest:
            raise Problem(409, "this idempotency key was used with another request")
        await earlier.settle()
        if earlier.is_gone:
            raise Problem(409, "the first request with this idempotency key failed: send it again")
        return JSONResponse(views.detailed(service, tenant, earlier), 201)
    alias = (asked.text("templateID") or BASE).strip()
    template, snapshot = sandbox_options.source(service, tenant, alias)
    facts = service.template(tenant, template)
    stated = sandbox_options.settings(asked, facts, public_by_default=len(service.tenants.by_name) == 1)
    if snapshot:
        stated = snapshot.sizes | stated | {"defaults": snapshot.defaults, "env": snapshot.defaults.env | stated["env"]}
    record = SandboxRecord(new_id(), tenant.name, template, alias, **stated)
    if key:
        record.idempotency_key, record.request_digest = key, digest
    network_rules.check(record, facts.allowed)
    stored, is_built = (snapshot.stored, bool(snapshot.build)) if snapshot else (None, False)
    managed = await service.create(record, sandbox_options.timeout(asked, tenant), stored, is_built=is_built)
    return JSONResponse(views.detailed(service, tenant, managed), 201)


def _on_sandbox(action: Action, status: int = 200) -> Endpoint:
    async def endpoint(service: Service, request: Request) -> Response:
        tenant = access.tenant_of(service, request)
        asked = await Fields.of(request)
        try:
            answer = await action(service, tenant, service.find(tenant, request.path_params["id"]), asked)
        except Gone:
            raise not_found() from None
        return Response(status_code=204) if answer is None else JSONResponse(answer, status)

    return endpoint


async def _info(service: Service, tenant: Tenant, managed: Managed, _: Fields) -> views.View:
    return views.detailed(service, tenant, managed)


async def _kill(service: Service, _: Tenant, managed: Managed, __: Fields) -> None:
    await service.kill(managed, "asked")


async def _connect(service: Service, tenant: Tenant, managed: Managed, asked: Fields) -> views.View:
    facts = service.template(tenant, managed.record.template)
    await managed.settle()
    if managed.state is State.PAUSED and managed.record.stored_has_memory and asked.truth("memory") is False:
        raise unsupported("resuming without the memory that a pause has kept")
    timeout, sizes = sandbox_options.timeout(asked, tenant), sandbox_options.sizes(asked, facts)
    await service.connect(managed, timeout, reboot=asked.truth("memory") is False, **sizes)
    return views.detailed(service, tenant, managed)


async def _set_timeout(service: Service, tenant: Tenant, managed: Managed, asked: Fields) -> None:
    await service.set_timeout(managed, sandbox_options.timeout(asked, tenant))


async def _pause(service: Service, _: Tenant, managed: Managed, asked: Fields) -> None:
    if not await service.pause(managed, "asked", memory=asked.truth("memory") is not False):
        raise Problem(409, "the sandbox is paused already")


async def _fork(service: Service, tenant: Tenant, managed: Managed, asked: Fields) -> list[views.View]:
    count = asked.whole("count", 1, _MOST_FORKS) or 1
    forks = await service.fork(managed, count, sandbox_options.timeout(asked, tenant))
    return [
        {"sandbox": views.detailed(service, tenant, each)}
        if isinstance(each, Managed)
        else {"error": {"code": each.status, "message": each.message}}
        for each in forks
    ]


async def _snapshot(service: Service, tenant: Tenant, managed: Managed, asked: Fields) -> views.View:
    name = None
    if written := asked.text("name"):
        name = sandbox_options.snapshot_id(written, tenant)
        if name is None or name.partition(":")[0] in service.templates:
            raise Problem(400, "a snapshot's name is NAME or NAME:TAG, of letters, digits and ._-, and no template's")
    return views.snapshot(await service.snapshot(managed, name, memory=asked.truth("memory") is not False))


async def _set_network(service: Service, tenant: Tenant, managed: Managed, asked: Fields) -> None:
    changes = sandbox_options.egress(asked)
    changes["has_internet"] = asked.truth("allow_internet_access")
    network_rules.check(replace(managed.record, **changes), service.template(tenant, managed.record.template).allowed)
    await service.amend(managed, **changes)


async def _set_retention(service: Service, _: Tenant, managed: Managed, asked: Fields) -> None:
    await service.amend(managed, retention=sandbox_options.retention(asked))


async def _metrics(service: Service, request: Request) -> Response:
    """A sample is taken when somebody asks, so a sandbox that nobody watches costs nothing."""
    managed = service.find(access.tenant_of(service, request), request.path_params["id"])
    start, end = _whole_number(request, "start") or 0, _whole_number(request, "end")
    await managed.settle()
    if (run := managed.run) and not (managed.samples and time.time() - managed.samples[-1][0] < _BETWEEN_SAMPLES):
        try:
            usage = Usage(**(await run.call("usage")).fields)
        except Gone:
            raise not_found() from None
        now = time.time()
        then, used = (
            (managed.samples[-1][0], managed.samples[-1][2].processor_seconds) if managed.samples else (run.began, 0)
        )
        managed.samples.append((now, 100 * max(0, usage.processor_seconds - used) / max(now - then, 0.01), usage))
    wanted = [each for each in managed.samples if start <= int(each[0]) and (end is None or int(each[0]) <= end)]
    return JSONResponse([views.metric(service, managed, *sample) for sample in wanted])


async def _delete_snapshot(service: Service, request: Request) -> Response:
    tenant, name = access.tenant_of(service, request), request.path_params["id"]
    if name in service.templates:
        raise Problem(403, "a template is the operator's, and goes when it leaves the server's configuration")
    identity = sandbox_options.snapshot_id(name, tenant) or ""
    tagged = [
        each.id
        for each in service.snapshots.values()
        if each.build and each.tenant == tenant.name and each.id.partition(":")[0] == identity.partition(":")[0]
    ]
    for doomed in tagged if tagged and ":" not in name else [identity]:
        await service.delete_snapshot(tenant, doomed)
    return Response(status_code=204)


# Lists, with their filters and pages.

_PAGE, _LARGEST_PAGE = 100, 1000
_STATES = {"running", "paused"}

R = TypeVar("R", SandboxRecord, SnapshotRecord)


def _whole_number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not re.fullmatch("-?[0-9]{1,15}", text):
        raise Problem(400, f"{name} must be a whole number")
    return None if text is None else int(text)


async def _list_sandboxes(service: Service, request: Request) -> Response:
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


async def _list_snapshots(service: Service, request: Request) -> Response:
    tenant, query = access.tenant_of(service, request), request.query_params
    found = [
        each
        for each in service.snapshots.values()
        if each.tenant == tenant.name and not each.build and query.get("sandboxID") in (None, each.sandbox)
    ]
    if name := query.get("name"):
        wanted = sandbox_options.snapshot_id(name, tenant) or ""
        width = None if ":" in name else wanted.find(":") + 1  # Without a tag, every tag matches.
        found = [each for each in found if wanted and each.id[:width] == wanted[:width]]
    return _page(request, found, views.snapshot)


def _page(request: Request, records: list[R], view: Callable[[R], views.View]) -> Response:
    """The token is the last item's place in the order, so nothing is skipped when others come and go."""
    query, limit = request.query_params, _whole_number(request, "limit")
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


ROUTES = [
    ("GET", "/v2/sandboxes", _list_sandboxes),
    ("GET", "/snapshots", _list_snapshots),
    *(("POST", f"{version}/sandboxes", _create) for version in ("", "/v2")),
    *(("POST", f"{version}/sandboxes/{{id}}/connect", _on_sandbox(_connect)) for version in ("", "/v2")),
    ("GET", "/sandboxes/{id}", _on_sandbox(_info)),
    ("DELETE", "/sandboxes/{id}", _on_sandbox(_kill)),
    ("POST", "/sandboxes/{id}/timeout", _on_sandbox(_set_timeout)),
    ("POST", "/sandboxes/{id}/pause", _on_sandbox(_pause)),
    ("POST", "/sandboxes/{id}/fork", _on_sandbox(_fork, 201)),
    ("POST", "/sandboxes/{id}/snapshots", _on_sandbox(_snapshot, 201)),
    ("PUT", "/sandboxes/{id}/network", _on_sandbox(_set_network)),
    ("PUT", "/sandboxes/{id}/paused-retention", _on_sandbox(_set_retention)),
    ("GET", "/sandboxes/{id}/metrics", _metrics),
    ("DELETE", "/templates/{id:path}", _delete_snapshot),
    *builds.ROUTES,
]
