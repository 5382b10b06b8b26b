"""The `kidglove` command."""

from __future__ import annotations

import os
import sys

from kidglove.api.upkeep import warm_up
from kidglove.errors import KidgloveError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

FAILED = 125


def main() -> NoReturn:
    _fill_closed_streams()
    try:
        if sys.argv[1:2] == ["run"]:
            warm_up()
        from kidglove.cli.arguments import dispatch

        status = dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except (KidgloveError, OSError) as error:
        status = 128 + 13 if isinstance(error, BrokenPipeError) else FAILED
        if status == FAILED:
            say(str(error))
    except KeyboardInterrupt:
        status = 128 + 2
    # Every sandbox is closed by now, and the interpreter's own tidying would take longer than one did.
    os._exit(status)


def say(message: str) -> None:
    """kidglove's own words go to stderr, with anything that a terminal would act on escaped."""
    from kidglove.text import printable

    lines = "\n".join(printable(line) for line in message.split("\n"))
    try:
        os.write(2, f"kidglove: {lines}\n".encode())
    except OSError:
        pass


def _fill_closed_streams() -> None:
    """Otherwise a socket of ours would get the number, and be taken for that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
