"""Booting the same init under Firecracker, through its API and vsock.

Unverified: no machine that tests kidglove can run it. The requests follow its published API description.
"""

from __future__ import annotations

import json
import select
import time

from kidglove.backends.microvm.machine import FILES_PORT, STREAM_PORT, TIMEOUT, Machine
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.microvm.machine import Shape

PROGRAM = "firecracker"
MOST_PROCESSORS = 32
_GUEST_ADDRESS = 3  # the lowest that is not reserved
_LONGEST_ANSWER = 1 << 16


def requests(shape: Shape, files: str, command_line: str, vsock: str) -> list[tuple[str, dict[str, object]]]:
    """Each is a PUT. None adds a drive or a network interface."""
    source = {"kernel_image_path": f"{files}/vmlinux", "initrd_path": f"{files}/initramfs", "boot_args": command_line}
    return [
        ("/machine-config", {"vcpu_count": shape.processors, "mem_size_mib": shape.memory >> 20}),
        ("/boot-source", dict(source)),
        ("/vsock", {"guest_cid": _GUEST_ADDRESS, "uds_path": vsock}),
        ("/actions", {"action_type": "InstanceStart"}),
    ]


class Firecracker(Machine):
    """`scratch` is an empty folder for its sockets."""

    def __init__(self, shape: Shape, scratch: str) -> None:
        super().__init__()
        self._shape = shape
        self._api, self._vsock = f"{scratch}/api", f"{scratch}/vsock"
        self._deadline = time.monotonic() + TIMEOUT

    def boot(self, files: str, command_line: str) -> socket.socket:
        """Returns init's stream."""
        # A connection that the VM makes to port N of the host arrives at the socket `uds_path`_N.
        listeners = [socket.socket(socket.AF_UNIX) for _ in range(2)]
        try:
            for listener, port in zip(listeners, (FILES_PORT, STREAM_PORT), strict=True):
                listener.bind(f"{self._vsock}_{port}")
                listener.listen(1)
            console = self.its_console.fileno()
            self.spawn([self._shape.program, "--api-sock", self._api], (console, console), ())
            for path, body in requests(self._shape, files, command_line, self._vsock):
                self._put(path, body)
            self.attach(self._accept(listeners[0]))
            stream = self._accept(listeners[1])
        finally:
            for listener in listeners:
                listener.close()  # so that no later connection from the VM finds anyone
        self.await_boot()
        return stream

    def _wait_for(self, readable: socket.socket) -> None:
        while not self.attend({readable.fileno(): select.POLLIN}, self._deadline):
            pass

    def _accept(self, listener: socket.socket) -> socket.socket:
        self._wait_for(listener)
        return socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]

    def _put(self, path: str, body: dict[str, object]) -> None:
        content = json.dumps(body).encode()
        head = f"PUT {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        connection = socket.socket(socket.AF_UNIX)
        try:
            while connection.connect_ex(self._api):  # until it listens
                self.attend({}, self._deadline, longest=0.005)
            connection.sendall(head.encode() + content, socket.MSG_NOSIGNAL)
            answer = b""
            while not _is_whole(answer):
                self._wait_for(connection)
                more = connection.recv(_LONGEST_ANSWER)
                if not more or len(answer) > _LONGEST_ANSWER:
                    raise self.failure(f"Firecracker did not answer {path}")
                answer += more
        finally:
            connection.close()
        if answer.split()[1:2] != [b"204"]:
            reason = answer.partition(b"\r\n\r\n")[2].decode(errors="replace")
            raise self.failure(f"Firecracker refused {path} ({reason[:300]})")


def _is_whole(answer: bytes) -> bool:
    head, ended, body = answer.partition(b"\r\n\r\n")
    stated = head.lower().partition(b"content-length:")[2].partition(b"\r")[0].strip()
    return bool(ended) and len(body) >= (int(stated) if stated.isdigit() else 0)
