"""Listing and killing a server's sandboxes, for the command line. It needs none of the service's libraries."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import quote

from kidglove import KidgloveError
from kidglove.sandbox.rpc.over_http import LARGEST_ANSWER, HttpTransport

_FIELDS = ("sandboxID", "templateID", "state", "startedAt", "endAt")


def sandboxes(server: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    token: str | None = ""
    transport = _connect(server)
    while token is not None:
        body, token = _ask(transport, "GET", f"/v2/sandboxes?order=asc&nextToken={quote(token)}")
        try:
            page = json.loads(body)
            found += [{name: str(each[name]) for name in _FIELDS} | {"metadata": each["metadata"]} for each in page]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise KidgloveError("that is not a kidglove server: check --server") from None
    return found


def kill(server: str, sandbox: str) -> None:
    try:
        _ask(_connect(server), "DELETE", f"/sandboxes/{quote(sandbox, safe='', errors='replace')}")
    except KidgloveError as error:
        raise KidgloveError(f"{sandbox}: {error}") from None


def _connect(server: str) -> HttpTransport:
    try:
        return HttpTransport(server)
    except ValueError:
        raise KidgloveError("--server takes a URL such as http://127.0.0.1:8700") from None


def _ask(transport: HttpTransport, method: str, path: str) -> tuple[bytes, str | None]:
    with transport.request(method, path) as answer:
        body = answer.whole(LARGEST_ANSWER)
    if answer.status >= 300:
        try:
            reason = str(json.loads(body)["message"])
        except (ValueError, TypeError, KeyError, RecursionError):
            reason = f"the server answered {answer.status}"
        raise KidgloveError(reason)
    return body, answer.header("X-Next-Token") or None
