"""Hearing of system calls that a seccomp filter holds back, and letting them go on."""

from __future__ import annotations

import ctypes
import fcntl
import time

from kidglove.core.linux import seccomp
from kidglove.core.linux.syscall import syscall, words

_NEW_LISTENER = 1 << 3
_WAIT_KILLABLY = 1 << 5  # Linux 5.19: once a call has been heard, no handled signal interrupts it.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_IS_VALID = 0x40082102
_SET_FLAGS = 0x40082104
_WAKE_ON_THIS_PROCESSOR = 1
_GO_ON = words(0, 1 << 32)  # no value, no error, and SECCOMP_USER_NOTIF_FLAG_CONTINUE
_PATH_MAX = 4096


class Call:
    """A struct seccomp_notif. `thread` is the caller's id."""

    def __init__(self, raw: bytearray) -> None:
        self.heard = time.monotonic()
        self.id = bytes(raw[:8])
        self.thread = int.from_bytes(raw[8:12], "little")
        self.number = int.from_bytes(raw[16:20], "little")
        self.arguments = memoryview(raw)[32:].cast("Q").tolist()


class Listener:
    """Installs the filter on this process and its future children. A process can be under only one listener."""

    def __init__(self, program: bytes) -> None:
        self.descriptor = seccomp.install(program, _NEW_LISTENER | _WAIT_KILLABLY)
        self._path = ctypes.create_string_buffer(_PATH_MAX)
        self._into_path = words(ctypes.addressof(self._path), _PATH_MAX)
        try:
            fcntl.ioctl(self.descriptor, _SET_FLAGS, _WAKE_ON_THIS_PROCESSOR)
        except OSError:
            pass  # Before Linux 6.6 each call takes a little longer.

    def receive(self) -> Call | None:
        """Only when the descriptor is readable. None if the caller has been interrupted since."""
        raw = bytearray(80)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, raw)
        except OSError:
            return None
        return Call(raw)

    def read_path(self, call: Call, address: int) -> bytes:
        """The caller can change it afterwards, so nothing may be permitted on the strength of it."""
        size = syscall("process_vm_readv", call.thread, self._into_path, 1, words(address, _PATH_MAX), 1)
        path = self._path.value
        if len(path) >= size:
            raise OSError(0, "the path has no end")
        return path

    def resume(self, call: Call) -> None:
        """The kernel carries the call out as if it had never been held."""
        try:
            fcntl.ioctl(self.descriptor, _SEND, call.id + _GO_ON)
        except OSError:
            pass  # The caller was killed.


def is_waiting(listener: int, call: Call) -> bool:
    try:
        fcntl.ioctl(listener, _IS_VALID, call.id)
    except OSError:
        return False
    return True
