"""Listing and killing a server's sandboxes, for the command line. It needs none of the service's libraries."""

from __future__ import annotations

import http.client
import json
import os
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlsplit

from kidglove import KidgloveError

KEY_VARIABLE = "KIDGLOVE_API_KEY"
_TIMEOUT = 60
_LARGEST_ANSWER = 64 << 20
_FIELDS = ("sandboxID", "templateID", "state", "startedAt", "endAt")


def sandboxes(server: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    token: str | None = ""
    while token is not None:
        body, token = _ask(server, "GET", f"/v2/sandboxes?order=asc&nextToken={quote(token)}")
        try:
            page = json.loads(body)
            found += [{name: str(each[name]) for name in _FIELDS} | {"metadata": each["metadata"]} for each in page]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise KidgloveError("that is not a kidglove server: check --server") from None
    return found


def kill(server: str, sandbox: str) -> None:
    try:
        _ask(server, "DELETE", f"/sandboxes/{quote(sandbox, safe='', errors='replace')}")
    except KidgloveError as error:
        raise KidgloveError(f"{sandbox}: {error}") from None


def _ask(server: str, method: str, path: str) -> tuple[bytes, str | None]:
    """It follows no redirect and uses no proxy, so the key goes to that server alone."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise KidgloveError(f"put the server's key in {KEY_VARIABLE}")
    try:
        url = urlsplit(server)
        kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[url.scheme]
        if not url.hostname:
            raise ValueError
        connection = kind(url.hostname, url.port, timeout=_TIMEOUT)
    except (KeyError, ValueError, http.client.InvalidURL):
        raise KidgloveError("--server takes a URL such as http://127.0.0.1:8700") from None
    try:
        with closing(connection):
            connection.request(method, url.path.rstrip("/") + path, headers={"X-API-Key": key})
            answer = connection.getresponse()
            body = answer.read(_LARGEST_ANSWER)
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise KidgloveError(f"cannot reach the server at {url.hostname}: {error}") from None
    if answer.status >= 300:
        try:
            reason = str(json.loads(body)["message"])
        except (ValueError, TypeError, KeyError, RecursionError):
            reason = f"the server answered {answer.status}"
        raise KidgloveError(reason)
    return body, answer.getheader("X-Next-Token") or None
