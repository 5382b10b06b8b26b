"""Reading and writing a file for the owner.

This runs in a confined child with the request's stream as descriptors 0 and 1, so a path, however the
sandbox has linked it, reaches exactly what a command could reach.
"""

from __future__ import annotations

import errno
import os
import stat

from kidglove.core import protocol
from kidglove.guest import spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK = 1 << 18


class Reach:
    """How paths are followed. A back end whose commands are not confined by the kernel brings its own."""

    def open(self, path: bytes, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def make_folders(self, path: bytes) -> None:
        os.makedirs(path, exist_ok=True)


_DIRECT = Reach()


def serve(request: dict[str, Any], reach: Reach = _DIRECT) -> None:
    os.set_blocking(0, True)
    with open(1, "wb", closefd=False) as replies:
        try:
            os.chdir(request["cwd"])
            if account := request.get("account"):
                spawn.become(account)
            if request["op"] == "read":
                with open(open_regular(request["path"], os.O_RDONLY, reach), "rb", buffering=0) as source:
                    while data := source.read(_CHUNK):
                        replies.write(protocol.frame(protocol.STDOUT, data))
            else:
                target = create(request["path"], reach)
                replies.write(protocol.frame(protocol.STARTED))
                replies.flush()
                receive_into(target)
            replies.write(protocol.frame(protocol.DONE))
        except OSError as error:
            replies.write(protocol.failed(error))


def create(path: bytes, reach: Reach = _DIRECT) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        return open_regular(path, flags, reach)
    except FileNotFoundError:
        reach.make_folders(os.path.dirname(path) or b".")
        return open_regular(path, flags, reach)


def open_regular(path: bytes, flags: int, reach: Reach = _DIRECT) -> int:
    # A FIFO or a device could keep the caller waiting for ever.
    try:
        descriptor = reach.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno == errno.ENXIO:  # a socket, or a FIFO that nobody reads
            error.errno = errno.EINVAL
        raise
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return descriptor


def receive_into(descriptor: int) -> None:
    decoder = protocol.Decoder()
    with open(descriptor, "wb") as target:
        while data := os.read(0, _CHUNK):
            for kind, payload in decoder.feed(data):
                if kind == protocol.END:
                    return
                target.write(payload)
    raise OSError(errno.EPIPE, "the owner hung up")
