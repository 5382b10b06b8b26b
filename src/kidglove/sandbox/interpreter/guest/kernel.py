"""A kernel's life: take a request, run it, and say so."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .channel import Channel
from .languages import Bash, JavaScript, Language


def main(language: str = "python") -> None:
    channel = Channel()
    try:
        engine = _engine(language, channel)
        channel.send("ready")
        for count, request in enumerate(channel.requests(), 1):
            os.environ.update(request.get("lasting_env", {}))
            try:
                with _variables(request["env"]):
                    channel.is_running = engine.is_in_process
                    channel.send("started", count=count)
                    engine.run(request["code"], request["env"])
                    channel.is_running = False
            except KeyboardInterrupt:  # It came just before or after the cell's own code.
                channel.is_running = False
                channel.send("error", name="KeyboardInterrupt", value="", traceback="")
            channel.send("done")
    except (EOFError, BrokenPipeError):
        channel.send("stderr", text=f"kidglove: {language} has ended\n")
    except Exception:
        channel.send("stderr", text=traceback.format_exc())
    finally:
        os._exit(1)  # A cell's threads must not keep it alive.


def _engine(language: str, channel: Channel) -> Language:
    if language == "python":
        from .python import Python

        return Python(channel)
    return {"bash": Bash, "javascript": JavaScript}[language](channel)


@contextmanager
def _variables(given: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in given}
    os.environ.update(given)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
