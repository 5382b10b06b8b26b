"""A client of `kidglove serve`. A call is a POST, whose body and answer are `packed`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from kidglove.errors import KidgloveError, SandboxError
from kidglove.host import http
from kidglove.sandbox.rpc.messages import Message, Reply, Transport, malformed, packed, unpacked
from kidglove.text import printable

# A new version for any change: a server that ignored a field could give a wider sandbox than was asked for.
PREFIX = "/kidglove/v2/"
KEY_VARIABLE = "KIDGLOVE_API_KEY"
LARGEST_ANSWER = 64 << 20
_TIMEOUT = 900  # A large snapshot takes minutes.
_TRIES = 10
_EXAMPLE = "server takes a URL such as http://127.0.0.1:8700, or http://127.0.0.1:8700?template=NAME"


class HttpTransport(Transport):
    """It follows no redirect and uses no proxy, so the key goes to that server alone."""

    def __init__(self, server: str) -> None:
        try:
            url = urlsplit(server.strip())
            http.Origin.of(url.geturl())
            options = dict(parse_qsl(url.query, strict_parsing=True))
            self.template = options.pop("template", None)
            if options or url.fragment or "@" in url.netloc:
                raise ValueError
        except ValueError:
            raise ValueError(_EXAMPLE) from None  # The URL may hold a password.
        self._base = f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SandboxError(f"put the server's key in {KEY_VARIABLE}")
        self._client = http.Client("check the server's URL, and that it is running", keep_alive=True)

    @contextmanager
    def request(
        self, method: str, path: str, body: bytes | None = None, timeout: float | None = http.TIMEOUT
    ) -> Iterator[http.Response]:
        try:
            with self._client.request(method, self._base + path, {"X-API-Key": self._key}, body, timeout) as response:
                yield response
        except KidgloveError as error:
            raise SandboxError(str(error)) from None

    def exchange(self, operation: str, fields: Message, data: bytes) -> Reply:
        timeout = None if operation == "write" else _TIMEOUT  # A command may take as long as it likes to read.
        for _ in range(_TRIES):
            with self.request("POST", PREFIX + operation, packed(fields, data), timeout) as response:
                body = response.whole(LARGEST_ANSWER)
            if response.status != HTTPStatus.TOO_MANY_REQUESTS or not response.header("Retry-After"):
                break
            time.sleep(1)  # The rate limit refused it before anything was done.
        answer, rest = unpacked(body)
        if response.status != HTTPStatus.OK and "error" not in answer:
            hint = f": check {KEY_VARIABLE}" * (response.status == HTTPStatus.UNAUTHORIZED)
            raise SandboxError(printable(f"{answer['message']}{hint}")) if "message" in answer else malformed()
        return answer, rest
