"""Messages between a daemon and a client. Both are the user's own processes, outside every sandbox."""

from __future__ import annotations

import _thread
import marshal
import os
import sys

from kidglove.core.posix import socket
from kidglove.errors import KidgloveError, PolicyError, SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

VERSION = 1
_INT = 4
_HEADER = 8
_MOST_DESCRIPTORS = 3


class Channel:
    """Any thread may send; one at a time may receive."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._sending = _thread.allocate_lock()
        self.descriptors: list[int] = []  # received, and not yet taken

    def peer(self) -> tuple[int, int]:
        """Its process id and user id, as the kernel has them."""
        packed = self._stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 3 * _INT)
        pid, user, _ = memoryview(packed).cast("I")
        return pid, user

    def send(self, op: str, *descriptors: int, **fields: object) -> None:
        message: Message = {"op": op, **fields}
        body = marshal.dumps(message, 4)
        packed = b"".join(descriptor.to_bytes(_INT, sys.byteorder) for descriptor in descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if packed else []
        with self._sending:
            self._stream.sendmsg([len(body).to_bytes(_HEADER, "little")], rights, socket.MSG_NOSIGNAL)
            self._stream.sendall(body, socket.MSG_NOSIGNAL)

    def send_error(self, error: Exception) -> None:
        is_worded = isinstance(error, KidgloveError | OSError | ValueError)
        text = str(error) if is_worded else f"the sandbox's daemon failed with {type(error).__name__}"
        self.send("error", text=text, is_policy=isinstance(error, PolicyError))

    def receive(self, timeout: float | None = None) -> Message:
        """Raises EOFError once the other end has gone, TimeoutError, or the error that it sent."""
        if timeout is not None:
            self._stream.settimeout(timeout)
        try:
            room = socket.CMSG_LEN(_MOST_DESCRIPTORS * _INT)
            header, extras, _, _ = self._stream.recvmsg(_HEADER, room, socket.MSG_CMSG_CLOEXEC)
            self.descriptors += [each for _, _, packed in extras for each in memoryview(packed).cast("i")]
            size = int.from_bytes(header + self._exactly(_HEADER - len(header)), "little")
            message: Message = marshal.loads(self._exactly(size))
        except ConnectionError:
            raise EOFError from None
        finally:
            if timeout is not None:
                self._stream.settimeout(None)
        if message["op"] == "error":
            raise (PolicyError if message["is_policy"] else SandboxError)(message["text"])
        return message

    def close(self) -> None:
        with self._sending:
            self._stream.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            if not (count := self._stream.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return data
