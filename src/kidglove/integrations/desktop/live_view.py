"""The live view: a page on loopback that shows the screen through noVNC, with a button to take control."""

import hmac
import json
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from kidglove.errors import KidgloveError
from kidglove.integrations.desktop import rfb
from kidglove.integrations.desktop.needs import NOVNC
from kidglove.integrations.desktop.programs import TIMEOUT
from kidglove.integrations.desktop.takeover import Control
from kidglove.sandbox.handle import Tunnel

_MOST_CONNECTIONS = 16
_LOOK_AGAIN = 0.1
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_SAFEGUARDS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Connection": "close",
}
# At its debug level the library would log the token and every key. This logger is outside the program's tree.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class View:
    def __init__(self, control: Control, port: int) -> None:
        if type(port) is not int or not 0 <= port < 1 << 16:
            raise ValueError("a port is a whole number up to 65535, and 0 takes a free one")
        self._control = control
        self._files = _files()
        self._token = secrets.token_urlsafe(24)
        self._room = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._is_closed = False
        try:
            self._server = serve(
                self._converse,
                "127.0.0.1",
                port,
                process_request=self._answer,
                compression=None,
                server_header=None,
                close_timeout=1,
                logger=_SILENT,
            )
        except OSError as error:
            raise KidgloveError(
                f"the live view cannot listen on port {port} ({error.strerror}): choose another"
            ) from None
        port = self._server.socket.getsockname()[1]
        self._hosts = f"127.0.0.1:{port}", f"localhost:{port}"
        self.url = f"http://{self._hosts[0]}/{self._token}/"
        threading.Thread(target=self._server.serve_forever, name="kidglove-view", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._server.shutdown()

    def _answer(self, _connection: ServerConnection, request: Request) -> Response | None:
        """None lets a WebSocket open."""
        token, _, name = request.path.removeprefix("/").partition("/")
        hosts, origins = request.headers.get_all("Host"), request.headers.get_all("Origin")
        is_socket = name in ("screen", "control")
        if len(hosts) != 1 or hosts[0] not in self._hosts:
            return _response(HTTPStatus.FORBIDDEN, b"Open the live view at 127.0.0.1.\n")
        if (origins or is_socket) and origins != [f"http://{hosts[0]}"]:
            return _response(HTTPStatus.FORBIDDEN, b"Only the live view's own page may ask.\n")
        if not hmac.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return _response(HTTPStatus.FORBIDDEN, b"Open the whole address that kidglove gave.\n")
        if is_socket:
            return None
        if file := self._files.get(name):
            return _response(HTTPStatus.OK, file.read_bytes(), _TYPES[file.suffix])
        return _response(HTTPStatus.NOT_FOUND, b"There is no such file.\n")

    def _converse(self, viewer: ServerConnection) -> None:
        assert viewer.request
        if self._room.acquire(blocking=False):
            try:
                with suppress(ConnectionClosed):
                    (self._show if viewer.request.path.endswith("/screen") else self._obey_buttons)(viewer)
            finally:
                self._room.release()

    def _obey_buttons(self, viewer: ServerConnection) -> None:
        control, told, problem = self._control, None, None
        while not self._is_closed:
            state = {"taken": control.is_taken, "request": control.request, "problem": problem or control.view_problem}
            if state != told:
                viewer.send(json.dumps(told := state))
            try:
                pressed = viewer.recv(_LOOK_AGAIN)
            except TimeoutError:
                continue
            try:
                problem = None
                if pressed == "take":
                    control.take()
                elif pressed == "hand back":
                    control.hand_back()
            except KidgloveError as error:
                problem = str(error)

    def _show(self, viewer: ServerConnection) -> None:
        """A connection has control or lacks it for life. Each change of hands ends them all."""
        with suppress(KidgloveError, OSError, ValueError), self._control.watching() as (tunnel, has_control):
            allowed = rfb.Filter(has_control=has_control)
            with _relaying(tunnel, viewer):
                while not self._is_closed:
                    with suppress(TimeoutError):
                        message = viewer.recv(_LOOK_AGAIN, decode=False)
                        tunnel.send(allowed.feed(message))


@contextmanager
def _relaying(tunnel: Tunnel, viewer: ServerConnection) -> Iterator[None]:
    def relay() -> None:
        with suppress(OSError, ConnectionClosed):
            while True:
                if data := tunnel.receive(TIMEOUT):
                    viewer.send(data)
        viewer.close()

    thread = threading.Thread(target=relay, name="kidglove-view", daemon=True)
    thread.start()
    try:
        yield
    finally:
        tunnel.hang_up()
        thread.join()


def _files() -> dict[str, Path]:
    """All that is served, so that no path is ever built from a request."""
    novnc, page = Path(NOVNC), Path(__file__).with_name("page")
    if not (novnc / "core/rfb.js").exists():
        raise KidgloveError("the live view needs noVNC: apt-get install novnc")
    scripts = [*novnc.glob("core/**/*.js"), *novnc.glob("vendor/pako/**/*.js")]
    own = {"": page / "index.html", "view.js": page / "view.js", "view.css": page / "view.css"}
    return own | {f"novnc/{file.relative_to(novnc)}": file for file in scripts}


def _response(status: HTTPStatus, body: bytes, kind: str = "text/plain") -> Response:
    headers = Headers({"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body)), **_SAFEGUARDS})
    return Response(status, status.phrase, headers, body)
