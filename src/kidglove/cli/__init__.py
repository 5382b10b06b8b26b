"""The `kidglove` command."""

from __future__ import annotations

import errno
import gc
import os
import sys

from kidglove.cli.output import FAILED, say
from kidglove.errors import KidgloveError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

BLOCKED = 2  # to an agent, a hook's every other failure means "go ahead"
_HOOK_DEADLINE = 60.0


def main() -> NoReturn:
    _fill_closed_streams()
    if sys.argv[1:2] == ["hook"]:
        _run_hook()
    try:
        status = _run_if_plain(sys.argv[2:]) if sys.argv[1:2] == ["run"] else None
        if status is None:
            from kidglove.cli.arguments import dispatch

            status = dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except (KidgloveError, OSError) as error:
        status = 128 + 13 if isinstance(error, BrokenPipeError) else FAILED
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            say(f"{error}. If that is the state folder, `kidglove gc` or `kidglove discard` makes room")
        elif status == FAILED:
            say(str(error))
    except KeyboardInterrupt:
        status = 128 + 2
    # Every sandbox is closed by now, and the interpreter's own tidying would take longer than one did.
    os._exit(status)


def _run_if_plain(words: list[str]) -> int | None:
    """`kidglove run`, by the shortest way. None if these words need the full parser."""
    gc.disable()  # Importing makes many objects, and no garbage.
    from kidglove.cli import plain_flags, run

    gc.freeze()
    gc.enable()
    options = plain_flags.read(run.configure, words)
    return None if options is None else run.main(options)


def _run_hook() -> NoReturn:
    """Whatever goes wrong, from an import to a hang, the tool call is blocked."""
    status = BLOCKED
    try:
        import _thread
        import time

        from kidglove.core.posix import signal

        def give_up(why: str) -> None:
            try:
                say(f"{why}, so the tool call is blocked")
            finally:
                os._exit(BLOCKED)

        def watch() -> None:
            time.sleep(_HOOK_DEADLINE)
            give_up(f"the hook reached no decision in {_HOOK_DEADLINE:g} s")

        _thread.start_new_thread(watch, ())
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: give_up("the hook was interrupted"))
        from kidglove.cli.arguments import dispatch

        try:
            outcome = dispatch(sys.argv[1:])
        except SystemExit:  # --help is no decision, unless a person is reading it
            outcome = 0 if os.isatty(1) else BLOCKED
        sys.stdout.flush()
        status = outcome
    except (KidgloveError, OSError) as error:
        say(str(error))
    except BaseException as error:
        say(f"the hook failed with {type(error).__name__}, so the tool call is blocked: run `kidglove doctor`")
    finally:
        os._exit(status)


def _fill_closed_streams() -> None:
    """Otherwise a socket of ours would get the number, and be taken for that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
