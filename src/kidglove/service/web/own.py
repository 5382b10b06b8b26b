"""The route that carries the calls of `Sandbox(server=...)`."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from kidglove.sandbox.remote.http import PREFIX, packed
from kidglove.service.own.call import Call
from kidglove.service.own.calls import perform
from kidglove.service.service import Service
from kidglove.service.web import access
from kidglove.service.web.fields import Fields, read_body

_LARGEST_BODY = 8 << 20


async def _call(service: Service, request: Request) -> Response:
    tenant = access.tenant_of(service, request)
    line, _, data = (await read_body(request, _LARGEST_BODY)).partition(b"\n")
    fields, data = await perform(request.path_params["operation"], Call(service, tenant, Fields.parse(line), data))
    return Response(packed(fields, data), 409 if "error" in fields else 200, media_type="application/octet-stream")


ROUTES = [("POST", PREFIX + "{operation}", _call)]
