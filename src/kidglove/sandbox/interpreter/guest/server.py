"""The HTTP interface that E2B's code interpreter SDKs call. It runs in the sandbox, so it pauses and ends with it."""

import base64
import errno
import json
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

Message = dict[str, Any]

PORT = 49999
ENVIRONMENT_HEADER = "x-kidglove-environment"  # the sandbox's variables, as JSON in Base64, in several parts
_MOST_CONTEXTS = 32
_LARGEST_REQUEST = 64 << 20
_GRACE = 3.0  # for a cell to heed an interruption
_PROGRAMS = {"python": sys.executable, "bash": "bash", "javascript": "node"}
_ALIASES = {"js": "javascript", "sh": "bash"}
_FORMATS = {
    **{f"text/{name}": name for name in ("html", "markdown", "latex")},
    **{f"image/{name}": name for name in ("png", "jpeg")},
    **{f"application/{name}": name for name in ("pdf", "json", "javascript")},
    **{f"kidglove/{name}": name for name in ("data", "chart")},
    "text/plain": "text",
    "image/svg+xml": "svg",
}
_DIED = "the kernel has died, perhaps for lack of memory. Its variables are lost, and the next cell starts a new one"
_RESTARTED = "kidglove: the last kernel had ended, so this is a new one, and earlier variables are lost\n"


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Kernel:
    def __init__(self, language: str, cwd: str, env: dict[str, str]) -> None:
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__package__}.kernel import main; main({language!r})"
        self.process = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=cwd,
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self._input, self.output = self.process.stdin, self.process.stdout
        self._unread = bytearray()
        self.is_used = False

    def send(self, request: Message) -> None:
        with suppress(OSError):  # `receive` meets the same trouble.
            self._input.write(json.dumps(request).encode() + b"\n")
            self._input.flush()

    def receive(self) -> list[Message]:
        """Call once `output` can be read. EOFError if it has died."""
        if not (data := os.read(self.output.fileno(), 1 << 20)):
            raise EOFError
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with suppress(OSError):
                os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()


class Context:
    def __init__(self, language: str, cwd: str, env: dict[str, str]) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.kernel = Kernel(language, cwd, env)
        self._turn = threading.Lock()
        self._has_told_of_death = self.is_removed = False

    def view(self) -> Message:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def restart(self, env: dict[str, str]) -> None:
        self.kernel.kill()
        with self._turn:
            self._restart_kernel(env)

    def run(self, cell: Message, env: dict[str, str], client: socket.socket, tell: Callable[[Message], None]) -> None:
        """The cell is interrupted if the client hangs up, which is how an SDK's timeout shows."""
        with self._turn:
            if select.select([client], [], [], 0)[0]:
                return  # It gave up while it waited for its turn.
            try:
                if self.kernel.process.poll() is not None and not self.is_removed:
                    if not self._has_told_of_death:
                        tell(_for_sdk({"type": "stderr", "text": _RESTARTED}))
                    self._restart_kernel(env)
                # A kernel that was started in a pool does not have the sandbox's variables yet.
                self.kernel.send(cell | {"lasting_env": {} if self.kernel.is_used else env})
                self.kernel.is_used = True
                self._follow(client, tell)
            except (EOFError, ValueError, OSError):
                self.kernel.kill()
                self._has_told_of_death = not select.select([client], [], [], 0)[0]
                tell({"type": "error", "name": "KernelDied", "value": _DIED, "traceback": ""})

    def _restart_kernel(self, env: dict[str, str]) -> None:
        self.kernel.kill()
        os.makedirs(self.cwd, exist_ok=True)
        self.kernel, self._has_told_of_death = Kernel(self.language, self.cwd, env), False

    def _follow(self, client: socket.socket, tell: Callable[[Message], None]) -> None:
        kernel, has_started, deadline = self.kernel, False, None
        while deadline is None or time.monotonic() < deadline:
            watched: list[Any] = [kernel.output, *[client] * (has_started and deadline is None)]
            readable = select.select(watched, [], [], deadline and max(0, deadline - time.monotonic()))[0]
            if client in readable:
                kernel.signal(signal.SIGINT)
                deadline = time.monotonic() + _GRACE
            messages = kernel.receive() if kernel.output in readable else []
            kinds = [message["type"] for message in messages]
            has_started |= "started" in kinds
            for message in messages:
                if message["type"] not in ("ready", "done"):
                    tell(_for_sdk(message))
            if "done" in kinds:
                return
        raise EOFError


def _for_sdk(message: Message) -> Message:
    if message["type"] == "started":
        return {"type": "number_of_executions", "execution_count": message["count"]}
    if message["type"] != "result":
        return message | {"timestamp": time.time_ns()}
    formats = message["formats"]
    result = {_FORMATS[name]: value for name, value in formats.items() if name in _FORMATS}
    text = result.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]  # E2B shows a string without its quotes.
    extra = {name: value for name, value in formats.items() if name not in _FORMATS}
    return {"type": "result", "is_main_result": message["is_main"], **result, **({"extra": extra} if extra else {})}


class Contexts:
    def __init__(self) -> None:
        self.by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._lock = threading.RLock()

    def add(self, language: str | None, cwd: str | None, env: dict[str, str]) -> Context:
        with self._lock:
            if len(self.by_id) >= _MOST_CONTEXTS:
                raise Refusal(429, f"a sandbox can have {_MOST_CONTEXTS} contexts: remove one")
            language, cwd = _language(language), os.path.abspath(os.path.expanduser(cwd or "."))
            try:
                os.makedirs(cwd, exist_ok=True)
                context = Context(language, cwd, env)
            except OSError as error:
                raise Refusal(400, f"cannot start a context in {cwd}: {error.strerror}") from None
            self.by_id[context.id] = context
            return context

    def default(self, language: str | None, env: dict[str, str]) -> Context:
        with self._lock:
            language = _language(language)
            if language not in self._defaults or self._defaults[language].is_removed:
                self._defaults[language] = self.add(language, None, env)
            return self._defaults[language]

    def find(self, name: str) -> Context:
        if context := self.by_id.get(name):
            return context
        raise Refusal(404, f"the context {name[:100]} was not found")

    def remove(self, name: str) -> None:
        with self._lock:
            context = self.find(name)
            del self.by_id[name]
        context.is_removed = True
        context.kernel.kill()


def _language(given: str | None) -> str:
    name = (given or "python").strip().lower()
    usable = [each for each, program in _PROGRAMS.items() if shutil.which(program)]
    if (name := _ALIASES.get(name, name)) not in usable:
        raise Refusal(400, f"this sandbox cannot run {name[:100]}: its languages are {', '.join(usable)}")
    return name


class Handler(BaseHTTPRequestHandler):
    """It speaks HTTP/1.0, so an answer ends with its connection."""

    disable_nagle_algorithm = True
    contexts = Contexts()

    def do_GET(self) -> None:
        try:
            self._route(self.path.partition("?")[0].strip("/").split("/"), self._body())
        except Refusal as refusal:
            self._answer(refusal.status, refusal.message)
        except (ValueError, OSError) as error:
            self._answer(400, f"the request could not be carried out: {error}")

    do_POST = do_DELETE = do_GET

    def log_message(self, *_: object) -> None:
        """Nobody reads a log."""

    def _route(self, path: list[str], asked: Message) -> None:
        contexts = self.contexts
        env = json.loads(base64.b64decode("".join(self.headers.get_all(ENVIRONMENT_HEADER, []))) or "{}")
        match self.command, *path:
            case "POST", "execute":
                self._execute(asked, env)
            case "GET", "health":
                self._answer(200, "OK")
            case "GET", "contexts":
                self._answer(200, [each.view() for each in list(contexts.by_id.values())])
            case "POST", "contexts":
                self._answer(200, contexts.add(_text(asked, "language"), _text(asked, "cwd"), env).view())
            case "POST", "contexts", name, "restart":
                contexts.find(name).restart(env)
                self._answer(200, None)
            case "DELETE", "contexts", name:
                contexts.remove(name)
                self._answer(200, None)
            case _:
                raise Refusal(404, "the interpreter has /execute, /contexts and /health")

    def _execute(self, asked: Message, env: dict[str, str]) -> None:
        code, name, language = (_text(asked, field) for field in ("code", "context_id", "language"))
        own = asked.get("env_vars") or {}
        if code is None or (name and language):
            raise Refusal(400, "give code, and at most one of context_id and language")
        if not (isinstance(own, dict) and all(map(_is_variable, own, own.values()))):
            raise Refusal(400, "env_vars must map names, without =, to strings, without NUL")
        context = self.contexts.find(name) if name else self.contexts.default(language, env)
        self._write(b"HTTP/1.0 200 OK\r\nContent-Type: application/x-ndjson\r\n\r\n")
        context.run({"code": code, "env": own}, env, self.connection, self._tell)
        self._tell({"type": "end_of_execution"})

    def _body(self) -> Message:
        size = int(self.headers.get("content-length", 0))
        if not 0 <= size <= _LARGEST_REQUEST or "transfer-encoding" in self.headers:
            raise Refusal(400, f"a request needs a Content-Length, of at most {_LARGEST_REQUEST >> 20} MiB")
        if not isinstance(asked := json.loads(self.rfile.read(size) or "{}"), dict):
            raise Refusal(400, "the request must be a JSON object")
        return asked

    def _answer(self, status: int, content: object) -> None:
        head = f"HTTP/1.0 {status} {self.responses[status][0]}\r\nContent-Type: application/json\r\n\r\n"
        self._write((head + json.dumps(content)).encode())

    def _tell(self, message: Message) -> None:
        self._write(json.dumps(message).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # The client has gone.
            self.connection.sendall(data)


def _text(asked: Message, name: str) -> str | None:
    if isinstance(value := asked.get(name), str | None):
        return value
    raise Refusal(400, f"{name} must be a string")


def _is_variable(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(name) and "=" not in name and "\0" not in name + value


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 256


def main() -> None:
    """Returns once the port is open and Python's kernel has started or failed. The server stays behind."""
    try:
        server = Server(("127.0.0.1", PORT), Handler)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return  # Another request was quicker.
        raise
    waiting, done = os.pipe()
    if os.fork():
        os.close(done)
        os.read(waiting, 1)
        return
    os.setsid()
    for number in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    select.select([Handler.contexts.default("python", {}).kernel.output], [], [])
    os.close(done)
    server.serve_forever(None)  # type: ignore[arg-type]
