"""A corporate proxy that the host itself must go through, as its environment names it."""

from __future__ import annotations

import base64
import ipaddress
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from kidglove.errors import PolicyError
from kidglove.record import Record


class Parent(Record):
    host: str
    port: int
    uses_tls: bool
    authorization: bytes | None

    def __repr__(self) -> str:
        return f"Parent({self.host}:{self.port})"


class Parents(Record):
    for_http: Parent | None = None
    for_the_rest: Parent | None = None
    exceptions: tuple[str, ...] = ()

    @classmethod
    def named_in(cls, environment: Mapping[str, str]) -> Parents:
        def first(*names: str) -> tuple[str, str]:
            spellings = (spelling for name in names for spelling in (name.lower(), name))
            return next(((name, environment[name]) for name in spellings if environment.get(name)), ("", ""))

        exceptions = first("NO_PROXY")[1].lower().replace(",", " ").split()
        return cls(
            _parse(*first("HTTP_PROXY", "ALL_PROXY")), _parse(*first("HTTPS_PROXY", "ALL_PROXY")), tuple(exceptions)
        )

    def choose(self, host: str, port: int, *, plain_http: bool) -> Parent | None:
        parent = self.for_http if plain_http else self.for_the_rest
        return None if parent is None or any(_covers(entry, host, port) for entry in self.exceptions) else parent


def _parse(variable: str, url: str) -> Parent | None:
    if not url:
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        # The value may hold a password.
        raise PolicyError(f"${variable} must read http://[USER:PASSWORD@]HOST:PORT: correct it, or unset it") from None
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
    authorization = b"Basic " + base64.b64encode(login.encode(errors="surrogateescape")) if login else None
    return Parent(parts.hostname, port, parts.scheme == "https", authorization)


def _covers(entry: str, host: str, port: int) -> bool:
    entry = entry.removesuffix(f":{port}").strip("[]")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or f".{host}".endswith("." + entry.lstrip("*.").rstrip("."))
