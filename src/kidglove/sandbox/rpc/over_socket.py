"""Calls over a Unix socket, between two of the user's own processes.

A frame is a length, in 8 bytes, and a `packed` message. Each call has an `id`, which its reply repeats, so many can be
under way on one connection. Before the reply may come questions, each of which takes a call `answer`.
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


def frame(fields: Message, data: bytes = b"") -> bytes:
    body = packed(fields, data)
    return len(body).to_bytes(HEADER, "little") + body


def read_frame(stream: socket.socket) -> bytes:
    """Raises EOFError once the other end has gone."""
    return _exactly(stream, int.from_bytes(_exactly(stream, HEADER), "little"))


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
                self._stream.sendall(frame(fields, data), socket.MSG_NOSIGNAL)
        except OSError:
            pass  # The receiver will find it closed.

    def _receive(self) -> None:
        try:
            while True:
                reply = unpacked(read_frame(self._stream))
                if replies := self._awaited.get(reply[0]["id"]):
                    replies.put(reply)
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
