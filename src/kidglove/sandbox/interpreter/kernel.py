"""One kernel's process, and the messages that it sends."""

import json
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kidglove.errors import SandboxError
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.interpreter.execution import Message, parsed
from kidglove.sandbox.interpreter.installation import GUEST, Installation, guest_sources
from kidglove.sandbox.process import Process

LARGEST_MESSAGE = 32 << 20
_MOST_MARKS = 1 << 21  # Parsed, `[[],[],...]` takes twenty times its size.
_FITS_A_PIPE = 4096
_LAST_WORDS = 1000
_TIME_TO_DIE = 5.0
_MODULES = ("channel", "languages", "charts", "python", "kernel")  # each after those that it imports
# The kernel's own code arrives on its input, so that it needs no file.
_LOADER = f"""import json, types
for name, source in json.loads(sys.stdin.readline()):
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__ = "{GUEST}"
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""


class Died(Exception):
    """It says how, and holds text from the sandbox."""

    def __init__(self, how: str, limit: str | None = None) -> None:
        super().__init__(how)
        self.limit = limit


class Kernel:
    """`news` is set whenever there may be something to receive."""

    def __init__(self, handle: Handle, installation: Installation, news: threading.Event) -> None:
        self._news = news
        self._unread, self._searched, self._complaints = bytearray(), 0, b""
        self._job = handle.start_program(installation.argv(_LOADER), {})
        self._process = Process(self._job, on_news=news.set)
        sources = guest_sources()
        self.send([(GUEST, "__path__ = []"), *((f"{GUEST}.{name}", sources[name]) for name in _MODULES)])

    @property
    def has_ended(self) -> bool:
        return self._process._poll_ending() or bool(getattr(self._job, "sandbox_ended", None))

    def send(self, request: object) -> None:
        """It never waits for a kernel that does not read."""
        line = json.dumps(request).encode() + b"\n"
        if len(line) <= _FITS_A_PIPE:
            self._write(line)
        else:
            threading.Thread(target=self._write, args=(line,), name="kidglove-cell", daemon=True).start()

    def receive(self, deadline: float, is_wanted: Callable[[], bool]) -> tuple[Message, int] | None:
        """The next message and its size. None at the deadline, or once `is_wanted` says that the caller has work."""
        while True:
            self._news.clear()
            if time.monotonic() >= deadline or is_wanted():
                return None
            if (end := self._unread.find(b"\n", self._searched)) >= 0:
                return self._take(end), end
            self._searched = len(self._unread)
            if self._searched > LARGEST_MESSAGE:
                raise Died(f"it sent a result of over {LARGEST_MESSAGE >> 20} MiB, and was ended", "output")
            has_ended = self._process._poll_ending()
            if piece := self._process._take_output():
                if piece[0] == "stdout":
                    self._unread += piece[1]
                else:
                    self._complaints = (self._complaints + piece[1])[-_LAST_WORDS:]
            elif has_ended:
                raise self._death()
            else:
                self._news.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        """With every process that it started."""
        self._process._set_pace(by_reader=False)
        with suppress(SandboxError, OSError):
            self._process.kill()
            self._process.wait(_TIME_TO_DIE)

    def _write(self, line: bytes) -> None:
        with suppress(SandboxError, OSError):  # `receive` meets the same trouble.
            self._process.write(line)

    def _take(self, end: int) -> Message:
        line, self._searched = bytes(self._unread[:end]), 0
        del self._unread[: end + 1]
        if len(line) > _MOST_MARKS and sum(map(line.count, b",[{")) > _MOST_MARKS:
            raise Died(f"it sent a result with over {_MOST_MARKS:,} commas and brackets, and was ended", "output")
        try:
            return parsed(line)
        except ValueError:
            raise Died("it sent something that is no message, and was ended") from None

    def _death(self) -> Died:
        result = self._process.wait()
        how = f"it reached the {result.limit} limit" if result.limit else f"its exit code was {result.exit_code}"
        said = [self._complaints.decode(errors="replace").strip(), *map(str, result.denials)]
        return Died(": ".join(filter(None, [getattr(self._job, "sandbox_ended", None) or how, *said])), result.limit)
