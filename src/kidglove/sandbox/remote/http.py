"""Calls over HTTP. A body, in either direction, is one line of JSON and then the bytes."""

from __future__ import annotations

import http.client
import json
import os
import select
import time
import weakref
from collections import deque
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from kidglove.errors import SandboxError
from kidglove.sandbox.remote.transport import Message, Transport, malformed
from kidglove.text import printable

PREFIX = "/kidglove/v1/"
KEY_VARIABLE = "KIDGLOVE_API_KEY"
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_TIME_TO_CONNECT = 30
_TIMEOUT = 900  # A large snapshot takes minutes.
_LARGEST_ANSWER = 64 << 20
_TRIES = 10
_EXAMPLE = "server takes a URL such as http://127.0.0.1:8700, or http://127.0.0.1:8700?template=NAME"


def packed(fields: Message, data: bytes) -> bytes:
    return json.dumps(fields).encode() + b"\n" + data


class HttpTransport(Transport):
    """It follows no redirect and uses no proxy, so the key goes to that server alone."""

    def __init__(self, server: str) -> None:
        try:
            url = urlsplit(server.strip())
            self._kind: type[http.client.HTTPConnection] = _CONNECTIONS[url.scheme]
            self._host, self._port = url.hostname or "", url.port
            options = dict(parse_qsl(url.query, strict_parsing=True))
            self.template = options.pop("template", None)
            if options or url.fragment or "@" in url.netloc or not self._host:
                raise ValueError
        except (KeyError, ValueError):
            raise ValueError(_EXAMPLE) from None  # The URL may hold a password.
        self._path = url.path.rstrip("/") + PREFIX
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SandboxError(f"put the server's key in {KEY_VARIABLE}")
        self._owner = os.getpid()
        self._idle: deque[http.client.HTTPConnection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def exchange(self, operation: str, fields: Message, data: bytes) -> tuple[Message, bytes]:
        for _ in range(_TRIES):
            # A command may take as long as it likes to read its input.
            response, body = self._post(operation, packed(fields, data), None if operation == "input" else _TIMEOUT)
            if response.status != http.client.TOO_MANY_REQUESTS or not response.getheader("Retry-After"):
                break
            time.sleep(1)  # The rate limit refused it before anything was done.
        line, _, rest = body.partition(b"\n")
        try:
            answer = json.loads(line)
            if not isinstance(answer, dict):
                raise malformed()
            if response.status != http.client.OK and "error" not in answer:
                hint = f": check {KEY_VARIABLE}" * (response.status == http.client.UNAUTHORIZED)
                raise SandboxError(printable(f"{answer['message']}{hint}"))
        except (ValueError, KeyError, RecursionError):
            raise malformed() from None
        return answer, rest

    def _post(self, operation: str, body: bytes, timeout: float | None) -> tuple[http.client.HTTPResponse, bytes]:
        connection = None
        try:
            connection = self._connection()
            connection.sock.settimeout(timeout)
            connection.request("POST", self._path + operation, body, {"X-API-Key": self._key})
            response = connection.getresponse()
            answer = response.read(_LARGEST_ANSWER)
            if response.length:
                raise http.client.HTTPException("its answer was cut off")
            if response.isclosed() and connection.sock and os.getpid() == self._owner:
                self._idle.append(connection)
                connection = None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise SandboxError(printable(f"cannot reach the server at {self._host}: {error}")) from None
        finally:
            if connection:
                connection.close()
        return response, answer

    def _connection(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while os.getpid() == self._owner:  # A forked child would share its parent's.
                connection, poller = self._idle.pop(), select.poll()
                poller.register(connection.sock, select.POLLIN)
                if not poller.poll(0):
                    return connection
                connection.close()  # as the server has
        connection = self._kind(self._host, self._port, timeout=_TIME_TO_CONNECT)
        connection.connect()
        return connection


def _close_all(connections: deque[http.client.HTTPConnection]) -> None:
    while connections:
        connections.pop().close()
