"""GET requests that keep a credential at the origin it was meant for."""

from __future__ import annotations

import http.client
import ipaddress
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import SplitResult, urljoin, urlsplit

from kidglove.errors import KidgloveError
from kidglove.network.parent import Parents
from kidglove.text import printable
from kidglove.version import __version__

TIMEOUT = 60.0
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class Interrupted(KidgloveError):
    """The connection failed, and another try may do better."""


class NotTls(KidgloveError):
    """The server answered, but does not speak TLS."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.isascii():
            return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        pass
    raise KidgloveError("the registry named an address that is no HTTP URL")  # which may be signed, so is not shown


def check_destination(url: str, *, local: bool) -> None:
    """`local` says that the registry itself is on loopback. No other may lead there, or out of TLS."""
    scheme, host, _ = origin(url)
    if is_loopback(host) and not local:
        raise KidgloveError(f"the registry pointed to {printable(host)} on this machine, which was refused")
    if scheme == "http" and not is_loopback(host):
        raise KidgloveError(f"the registry pointed to {printable(host)} over plain HTTP, which is only for loopback")


class Transport:
    def __init__(self, *, local: bool) -> None:
        self._local = local
        self._proxies = Parents.named_in(os.environ)
        self._tls = ssl.create_default_context()  # reads $SSL_CERT_FILE and $SSL_CERT_DIR

    @contextmanager
    def get(self, url: str, headers: dict[str, str], authorization: str = "") -> Iterator[Answer]:
        first = origin(url)
        for _ in range(_MOST_REDIRECTS + 1):
            check_destination(url, local=self._local)
            at_home = origin(url) == first
            if not at_home:
                authorization = ""  # for good: a stranger must not choose what is asked with it
            sent = {"User-Agent": f"kidglove/{__version__}"} | headers
            if authorization:
                sent["Authorization"] = authorization
            connection = self._connection(*origin(url))
            try:
                with _explained(origin(url)[1]):
                    connection.request("GET", _target(urlsplit(url)), headers=sent)
                    response = connection.getresponse()
                with response:
                    location = response.getheader("Location")
                    if response.status not in _REDIRECTS or not location:
                        yield Answer(response, origin(url)[1], at_home)
                        return
            finally:
                connection.close()
            with _explained(origin(url)[1]):
                url = urljoin(url, location)
        raise KidgloveError(f"{printable(first[1])} redirected more than {_MOST_REDIRECTS} times")

    def _connection(self, scheme: str, host: str, port: int) -> http.client.HTTPConnection:
        with _explained(host):
            if scheme == "http":
                return http.client.HTTPConnection(host, port, timeout=TIMEOUT)
            proxy = None if is_loopback(host) else self._proxies.choose(host, port, plain_http=False)
            if proxy is None:
                return http.client.HTTPSConnection(host, port, timeout=TIMEOUT, context=self._tls)
            if proxy.uses_tls:
                raise KidgloveError("images cannot be pulled through an https:// proxy: give $HTTPS_PROXY as http://")
            connection = http.client.HTTPSConnection(proxy.host, proxy.port, timeout=TIMEOUT, context=self._tls)
            login = {"Proxy-Authorization": proxy.authorization.decode()} if proxy.authorization else {}
            connection.set_tunnel(host, port, login)
            return connection


class Answer:
    def __init__(self, response: http.client.HTTPResponse, host: str, at_home: bool) -> None:
        self._response, self._host = response, host
        self.status = response.status
        self.at_home = at_home  # whether it comes from the origin that was asked

    def header(self, name: str) -> str:
        return self._response.getheader(name) or ""

    def piece(self) -> bytes:
        """What has arrived. Empty at the end."""
        with _explained(self._host):
            return self._response.read1(1 << 20)

    def whole(self, most: int) -> bytes:
        content = bytearray()
        while piece := self.piece():
            content += piece
            if len(content) > most:
                raise KidgloveError(f"{printable(self._host)} sent a document of more than {most} bytes")
        return bytes(content)


def _target(parts: SplitResult) -> str:
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


@contextmanager
def _explained(host: str) -> Iterator[None]:
    host = printable(host)
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise KidgloveError(
            f"the certificate of {host} is not trusted ({error.verify_message}): "
            "if it is your own, name its authority's file in $SSL_CERT_FILE"
        ) from None
    except OSError as error:
        if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise NotTls(f"{host} does not speak TLS, and plain HTTP is only for loopback") from None
        why = printable(str(error.strerror or error))
        raise Interrupted(f"cannot reach {host} ({why}): check the name, the network and $HTTPS_PROXY") from None
    except (http.client.HTTPException, ValueError) as error:  # Their messages can quote a header or a signed URL.
        raise Interrupted(f"the exchange with {host} was not valid HTTP ({type(error).__name__})") from None
