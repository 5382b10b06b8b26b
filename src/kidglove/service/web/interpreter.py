"""The port of the code interpreter. Its server is in the sandbox; this guards it, and starts it when it is absent."""

import base64
import json

from starlette.requests import HTTPConnection

from kidglove.sandbox.interpreter.guest.server import ENVIRONMENT_HEADER, PORT
from kidglove.sandbox.results import Result
from kidglove.service.config import INTERPRETER
from kidglove.service.interpreter_template import START, TIME_TO_START
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Command, Run
from kidglove.service.service import Service
from kidglove.service.web import access

_LONGEST_HEADER = 60_000


def is_addressed(service: Service, sandbox: str, port: int) -> bool:
    managed = service.sandboxes.get(sandbox)
    return port == PORT and managed is not None and managed.record.template == INTERPRETER


def require_token(service: Service, request: HTTPConnection, sandbox: str) -> None:
    """It runs code, so it is never public, even where the sandbox's other ports are."""
    if not any(access.has_token(service, request, sandbox, kind) for kind in (access.ACCESS, access.TRAFFIC)):
        raise Problem(403, f"the interpreter's port is private: send the sandbox's token as {access.TRAFFIC_HEADER}")


def environment_headers(run: Run) -> list[tuple[bytes, bytes]]:
    """The server may have started in a pool, before the sandbox had its variables."""
    variables = run.managed.record.env | {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": run.id}
    text, name = base64.b64encode(json.dumps(variables).encode()), ENVIRONMENT_HEADER.encode()
    return [(name, text[start : start + _LONGEST_HEADER]) for start in range(0, len(text), _LONGEST_HEADER)]


async def start(run: Run) -> None:
    command = Command(START, None, {}, None, TIME_TO_START, has_input=False, terminal=None, tag=None)
    started, listener = await run.start(command)
    try:
        while not isinstance(news := await listener.hear(), Result):
            if isinstance(news, Problem):
                raise news
    finally:
        started.leave(listener)
    if any(each.kind == "command" for each in news.denials):
        raise Problem(403, "the template's command rules do not allow python3, so it cannot run code")
    if news.exit_code:
        why = f"the {news.limit} limit" if news.limit else f"exit code {news.exit_code}"
        raise Problem(500, f"the interpreter could not start: it ended with {why}")
