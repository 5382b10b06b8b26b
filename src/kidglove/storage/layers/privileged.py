"""Acting on what a sandbox made, whatever modes and owners it chose.

An ordinary user has those rights only inside a user namespace, so a worker process lives in one. There, as for
root, the caller's own id reads as 0.
"""

from __future__ import annotations

import os
import sys
from functools import cache

from kidglove.core import wire
from kidglove.core.helpers import PACKAGE_PARENT, Child, least_environment
from kidglove.errors import KidgloveError
from kidglove.host.sessions import remove_tree
from kidglove.storage.layers import ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    T = TypeVar("T")

_MAIN = (
    "import sys; sys.path.append(sys.argv[1]); from kidglove.storage.layers.worker import main; main(int(sys.argv[2]))"
)


def _command() -> tuple[list[str], dict[str, str]]:
    utf8 = f"utf8={sys.getfilesystemencoding() == 'utf-8':d}"
    # -S and -P: nothing is imported from site-packages or the current folder.
    return [sys.executable, "-S", "-P", "-X", utf8, "-c", _MAIN, PACKAGE_PARENT, str(os.getpid())], least_environment()


@cache
def _namespace(_user: int) -> int | None:
    """Without one, the user's plain rights are all there is on this host. A call that needs more says so."""
    return ids.subordinate_namespace() or ids.own_namespace()


_worker = Child(_command)


def call(function: Callable[..., T], *args: object, descriptors: Sequence[int] = ()) -> T:
    """Return `function(*descriptors, *args)`.

    The function belongs to kidglove or the standard library, and leaves the descriptors open. It has neither the
    caller's environment nor its current folder, so paths must be absolute.
    """
    if os.geteuid() == 0:
        return function(*descriptors, *args)
    import pickle

    request = pickle.dumps((function, args, len(descriptors)))
    namespace = _namespace(os.geteuid())
    ours, theirs = wire.pair()
    try:
        try:
            # Without a namespace, the socket stands in its place.
            _worker.send(theirs.fileno(), namespace or theirs.fileno(), *descriptors)
        finally:
            theirs.close()
        wire.send(ours, request)
        reply = wire.receive(ours)
    except (EOFError, ConnectionError):
        raise KidgloveError("the process that handles a sandbox's files ended unexpectedly: try again") from None
    finally:
        ours.close()
    result: T
    result, error = pickle.loads(reply)
    if error is not None:
        raise error
    return result


def remove(path: str) -> None:
    """Remove a folder and all in it. What cannot be removed is left for the next `gc`."""
    remove_tree(path)
    if os.geteuid() != 0 and os.path.lexists(path):
        call(remove_tree, os.path.abspath(path))
