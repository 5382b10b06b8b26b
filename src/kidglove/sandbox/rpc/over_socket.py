"""Calls over a Unix socket, between two of the user's own processes.

A frame is two lengths, of 4 bytes each, and then a line of JSON and the data. Each call has an `id`, which its reply
repeats, so many can be under way on one connection. Before the reply may come questions, each of which takes a call
`answer`.
"""

import itertools
import threading
from collections.abc import Callable
from queue import SimpleQueue

from kidglove.approval.questions import Answer, Question
from kidglove.core.posix import socket
from kidglove.errors import SandboxError
from kidglove.sandbox.rpc.messages import Ended, Message, Reply, Transport, packed, unpacked

HEADER = 8


def head(fields: Message, data: bytes = b"") -> bytes:
    """What is sent before the data, which is kept apart so that it need not be copied."""
    line = packed(fields)
    return len(line).to_bytes(4, "little") + len(data).to_bytes(4, "little") + line


def sizes_in(header: bytes) -> tuple[int, int]:
    return int.from_bytes(header[:4], "little"), int.from_bytes(header[4:], "little")


def read_frame(stream: socket.socket) -> tuple[bytes, bytes]:
    """The line of JSON, and the data. Raises EOFError once the other end has gone."""
    line, data = (_exactly(stream, size) for size in sizes_in(_exactly(stream, HEADER)))
    return line, data


class SocketTransport(Transport):
    def __init__(self, stream: socket.socket, name: str) -> None:
        self.approver: Callable[[Question], Answer | bool | None] | None = None  # on the thread that made the call
        self._stream, self._name = stream, name
        self._ids = itertools.count(1)
        self._sending = threading.Lock()
        self._awaited: dict[int, SimpleQueue[Reply | None]] = {}
        self._is_over = False
        self._receiver = threading.Thread(target=self._receive, name="kidglove-replies", daemon=True)
        self._receiver.start()

    def exchange(self, operation: str, fields: Message, data: bytes) -> Reply:
        replies = self._awaited[number := next(self._ids)] = SimpleQueue[Reply | None]()
        try:
            self._send(fields | {"id": number, "operation": operation}, data)
            while not (self._is_over and replies.empty()) and (reply := replies.get()):
                if "question" not in reply[0]:
                    return reply
                self._answer(number, reply[0]["question"])
        finally:
            del self._awaited[number]
        raise Ended(f"the sandbox {self._name} has ended")

    def close(self) -> None:
        try:
            self._stream.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass  # It is closed already.
        self._receiver.join()
        with self._sending:
            self._stream.close()

    def _answer(self, number: int, fields: Message) -> None:
        question = Question(**fields)._replace(grants=tuple(fields["grants"]), choices=tuple(fields["choices"]))
        answer = self.approver(question) if self.approver else None
        given = answer._asdict() if isinstance(answer, Answer) else answer is True
        self._send({"id": number, "operation": "answer", "answer": given})

    def _send(self, fields: Message, data: bytes = b"") -> None:
        try:
            with self._sending:
                self._stream.sendall(head(fields, data) + data, socket.MSG_NOSIGNAL)
        except OSError:
            pass  # The receiver will find it closed.

    def _receive(self) -> None:
        try:
            while True:
                line, data = read_frame(self._stream)
                fields = unpacked(line)[0]
                if replies := self._awaited.get(fields["id"]):
                    replies.put((fields, data))
        except (EOFError, OSError, SandboxError):
            pass
        finally:
            self._is_over = True
            for replies in list(self._awaited.values()):
                replies.put(None)


def _exactly(stream: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        try:
            pieces.append(stream.recv(size, socket.MSG_WAITALL))
        except ConnectionError:
            raise EOFError from None
        if not pieces[-1]:
            raise EOFError
        size -= len(pieces[-1])
    return b"".join(pieces)
