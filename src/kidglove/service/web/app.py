"""The ASGI application: a request goes to a sandbox's port, or to one of the routes."""

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from kidglove.service.problems import unsupported
from kidglove.service.service import Service
from kidglove.service.web import access, control, filesystem, own_api, ports, processes, status, transfers
from kidglove.service.web.answers import failure, noted
from kidglove.service.web.connect import Endpoint


async def _unsupported(_: Service, request: Request) -> Response:
    path = request.scope["path"]
    hint = ": the operator defines templates in the server's configuration" * ("templates" in path)
    hint += ": use the same version of kidglove as the server" * path.startswith("/kidglove/")
    raise unsupported(f"{request.method} {path[:200]}{hint}")


_ROUTES = (
    *processes.ROUTES,
    ("GET", "/sandboxes/metrics", _unsupported),  # which would pass for a sandbox's id
    *control.ROUTES,
    *own_api.ROUTES,
    *transfers.ROUTES,
    *filesystem.ROUTES,
    *status.ROUTES,
)
_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class App:
    def __init__(self, service: Service) -> None:
        self.in_flight = 0
        self._service = service
        routes = [self._route([method], path, endpoint) for method, path, endpoint in _ROUTES]
        self._router = Router([*routes, self._route(_METHODS, "/{other:path}", _unsupported)], redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.in_flight += 1
        try:
            target = access.addressee(HTTPConnection(scope))
            if target and target[1] != access.ENVD_PORT:
                await ports.forward(self._service, scope, receive, send, *target)
            else:
                await self._router(scope, receive, send)
        finally:
            self.in_flight -= 1

    def _route(self, methods: list[str], path: str, endpoint: Endpoint) -> Route:
        service, label = self._service, f"{methods[0]} {path}" if len(methods) == 1 else "other"

        async def answer(request: Request) -> Response:
            try:
                response = await endpoint(service, request)
            except Exception as error:
                response = failure(await noted(service, request, error))
            service.telemetry.requests.labels(label, response.status_code).inc()
            return response

        return Route(path, answer, methods=methods)
