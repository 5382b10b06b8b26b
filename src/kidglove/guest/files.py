"""Reading and writing a file for the owner.

This runs in a confined child with the request's stream as descriptors 0 and 1, so a path, however the
sandbox has linked it, reaches exactly what a command could reach.
"""

from __future__ import annotations

import errno
import os
import stat

from kidglove.guest import protocol, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK = 1 << 18


def serve(request: dict[str, Any]) -> None:
    os.set_blocking(0, True)
    with open(1, "wb", closefd=False) as replies:
        try:
            os.chdir(request["cwd"])
            if account := request.get("account"):
                spawn.become(account)
            if request["op"] == "read":
                with open(open_regular(request["path"], os.O_RDONLY), "rb", buffering=0) as source:
                    while data := source.read(_CHUNK):
                        replies.write(protocol.frame(protocol.STDOUT, data))
            else:
                target = create(request["path"])
                replies.write(protocol.frame(protocol.STARTED))
                replies.flush()
                receive_into(target)
            replies.write(protocol.frame(protocol.DONE))
        except OSError as error:
            replies.write(protocol.failed(error))


def create(path: bytes) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        return open_regular(path, flags)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
        return open_regular(path, flags)


def open_regular(path: bytes, flags: int) -> int:
    # A FIFO or a device could keep the caller waiting for ever.
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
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
