"""Health, metrics and the status page.

The page's files hold no data: its script asks for one tenant's, with a key that is never a cookie.
"""

from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service.sandboxes import Managed, State
from kidglove.service.service import Service
from kidglove.service.web import access, views
from kidglove.service.web.connect import Endpoint
from kidglove.text import printable

_MOST_LISTED = 500
_LONGEST_METADATA = 200
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script';"
    " trusted-types 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _file(name: str, kind: str) -> Endpoint:
    content = files(__package__).joinpath("page", name).read_bytes()

    async def endpoint(_service: Service, _request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return endpoint


async def _data(service: Service, request: Request) -> Response:
    tenant = access.tenant_of(service, request)
    own = sorted(service.of(tenant), key=lambda managed: (managed.state is State.PAUSED, -managed.record.started))
    paused = sum(managed.state is State.PAUSED for managed in own)
    pools = [
        {"template": name, "backend": service.templates[name].backend, "ready": ready}
        for name, ready in (await service.runner.pool_levels()).items()
        if tenant.templates is None or name in tenant.templates
    ]
    # A request with a wrong key is nobody's, so it is the operator who hears of it.
    owners = (tenant.name, None) if tenant.operator else (tenant.name,)
    refusals = [each for owner in owners for each in service.telemetry.recent_refusals[owner]]
    view = {
        "tenant": tenant.name,
        "running": len(own) - paused,
        "quota": tenant.running,
        "paused": paused,
        "sandboxes": list(map(_row, own[:_MOST_LISTED])),
        "pools": pools,
        "refusals": [
            {"time": each.time, "kind": each.kind, "sandbox": each.sandbox, "reason": printable(each.reason)}
            for each in sorted(refusals, key=lambda each: -each.time)
        ],
    }
    return JSONResponse(view, headers=_HEADERS)


def _row(managed: Managed) -> views.View:
    record = managed.record
    metadata = ", ".join(f"{name}={value}" for name, value in record.metadata.items())
    return {
        "id": record.id,
        "template": record.template,
        "state": views.state(managed),
        "started": record.started,
        "ends": record.deleted_at if managed.state is State.PAUSED else record.ends,
        "commands": len(managed.run.commands) if managed.run else None,
        "metadata": printable(metadata[:_LONGEST_METADATA]) + "…" * (len(metadata) > _LONGEST_METADATA),
    }


async def _health(service: Service, request: Request) -> Response:
    """The SDK asks the same path whether one sandbox is running."""
    if access.addressee(request):
        await access.run_by_token(service, request, may_resume=False)
        return Response(status_code=204)
    return JSONResponse({"status": "draining"}, 503) if service.is_draining else JSONResponse({"status": "ok"})


async def _metrics(service: Service, request: Request) -> Response:
    access.operator_of(service, request)
    telemetry = service.telemetry
    for template, ready in (await service.runner.pool_levels()).items():
        telemetry.pool_ready.labels(template).set(ready)
    for name, tenant in service.tenants.by_name.items():
        states = [views.state(managed) for managed in service.of(tenant)]
        for state in ("running", "paused"):
            telemetry.sandboxes.labels(name, state).set(states.count(state))
        telemetry.snapshots.labels(name).set(sum(owner == name for owner, _ in service.snapshots))
    return Response(generate_latest(telemetry.registry), media_type=CONTENT_TYPE_LATEST)


ROUTES = [
    ("GET", "/health", _health),
    ("GET", "/metrics", _metrics),
    ("GET", "/status", _file("status.html", "text/html")),
    ("GET", "/status.css", _file("status.css", "text/css")),
    ("GET", "/status.js", _file("status.js", "text/javascript")),
    ("GET", "/status.json", _data),
]
