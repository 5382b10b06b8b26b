"""Routes for whoever runs the service: health and metrics."""

from __future__ import annotations

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service.service import Service
from kidglove.service.web import access, views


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


ROUTES = [("GET", "/health", _health), ("GET", "/metrics", _metrics)]
