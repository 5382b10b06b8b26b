"""A server that answers create, run and kill at once, to show what the SDK and HTTP cost by themselves."""

import json
import socket

import uvicorn

from kidglove.service.web.connect import frame
from kidglove.service.web.views import ENVD_VERSION

SANDBOX = {"sandboxID": "a" * 20, "templateID": "base", "clientID": "idle", "envdVersion": ENVD_VERSION}
EVENTS = [{"start": {"pid": 2}}, {"data": {"stdout": "aGVsbG8="}}, {"end": {"exited": True, "status": "exit status 0"}}]
CREATED = 201, b"application/json", json.dumps(SANDBOX | {"envdAccessToken": "idle", "domain": "localhost"}).encode()
RAN = 200, b"application/connect+json", b"".join(frame({"event": each}) for each in EVENTS) + frame({}, 2)
KILLED = 204, b"text/plain", b""


async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    status, kind, body = KILLED if scope["method"] == "DELETE" else RAN if "Process" in scope["path"] else CREATED
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # Only then does asyncio turn Nagle's delay off.
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error")).run([listener])
