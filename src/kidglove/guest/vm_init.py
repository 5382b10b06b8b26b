"""A VM's first process. It readies the kernel, forks the guest, and then carries file requests to the monitor.

All that does not depend on the sandbox is done before the first acknowledgement, where the boot snapshot is taken.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import select
import struct
import time

from kidglove.core.linux import namespaces
from kidglove.core.linux.syscall import pidfd_open, syscall
from kidglove.core.posix import signal, socket
from kidglove.guest import vm_sandbox, vm_wire
from kidglove.guest.vm_sandbox import mount

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
# Reading ahead in the background, O_TRUNC within the open, large writes, dropping cached data when a file's time
# changes, lookups side by side, a limit of our own on transfers, and cached links.
_FUSE_FLAGS = 1 << 0 | 1 << 3 | 1 << 5 | 1 << 12 | 1 << 18 | 1 << 22 | 1 << 23
_READ_AHEAD = 1 << 17
_PAGE = 4096
_TOP_OF_ID, _UNOPENED = 15, vm_wire.UNOPENED >> 56  # that byte of a message, and that bit of the byte


def main() -> None:
    try:
        _prepare_kernel()
        files, stream = _open_channel(vm_wire.FILES_PORT), _open_channel(vm_wire.STREAM_PORT)
        views = {
            place: _mount_view(place) for place in (vm_sandbox.VIEW, vm_sandbox.VIEW_WITH_USERS, vm_sandbox.SYSTEM_VIEW)
        }
        namespaces.unshare(namespaces.PID)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM)
        guest = os.fork()
        if guest == 0:
            for descriptor in (files, *views.values(), ours.detach()):
                os.close(descriptor)
            vm_sandbox.main(theirs.detach(), stream)
        theirs.close()
        if ours.recv(1):
            _Carrier(files, views, guest, ours).run()
    except BaseException as error:
        os.write(2, f"kidglove: {error!r}\n".encode())
    time.sleep(0.05)  # for the console
    os._exit(1)  # The kernel then panics, and that ends the VM.


def _prepare_kernel() -> None:
    for kind, target in (("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")):
        os.makedirs(target, exist_ok=True)
        mount(kind, target)
    for name in sorted(os.listdir("/modules")) if os.path.isdir("/modules") else ():
        with open(f"/modules/{name}", "rb") as module:
            try:
                syscall("finit_module", module.fileno(), b"", 0)
            except OSError as error:
                raise OSError(error.errno, f"the kernel does not take the module {name}") from None
        os.unlink(f"/modules/{name}")


def _open_channel(number: int) -> int:
    if os.environ.get("kidglove_channel") == "vsock":  # noqa: SIM112
        connection = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
        connection.connect((socket.VMADDR_CID_HOST, number))
        return connection.detach()
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        for name in os.listdir("/dev"):
            if name.startswith("vport") and name.endswith(f"p{number}"):
                port = os.open(f"/dev/{name}", os.O_RDWR)
                select.select([], [port], [])  # until the host's end is connected
                return port
        time.sleep(0.01)
    raise OSError("the kernel has no driver for virtio serial ports")


def _mount_view(place: str) -> int:
    """Mounting asks only for the protocol's version, so it can be done before there is a view."""
    if not os.path.exists("/dev/fuse"):
        raise OSError("the kernel has no FUSE")
    requests = os.open("/dev/fuse", os.O_RDWR)
    os.mkdir(place)
    options = f"fd={requests},rootmode=40000,user_id=0,group_id=0,allow_other"
    mount("fuse", place, vm_sandbox.INERT, options + ",default_permissions" * (place != vm_sandbox.VIEW))
    unique = vm_wire.REQUEST.unpack_from(os.read(requests, vm_wire.LARGEST_MESSAGE))[2]
    most = vm_wire.LARGEST_TRANSFER
    terms = struct.pack("<4I2H2IH34x", 7, 31, _READ_AHEAD, _FUSE_FLAGS, 32, 24, most, 1, most // _PAGE)
    os.write(requests, vm_wire.REPLY.pack(vm_wire.REPLY.size + len(terms), 0, unique) + terms)
    os.set_blocking(requests, False)
    return requests


class _Carrier:
    """Moves whole messages between the kernel's FUSE device and the channel, and carries out the monitor's orders."""

    def __init__(self, files: int, views: dict[str, int], guest: int, to_guest: socket.socket) -> None:
        self._files = files
        self._views = views
        self._requests = views[vm_sandbox.VIEW]
        self._system = views[vm_sandbox.SYSTEM_VIEW]
        self._guest = guest
        self._to_guest = to_guest
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self._poller = select.poll()
        self._outgoing = memoryview(bytearray(vm_wire.LARGEST_MESSAGE))
        self._incoming = memoryview(bytearray(2 * vm_wire.LARGEST_MESSAGE))
        self._filled = 0

    def run(self) -> None:
        guest_ended = pidfd_open(self._guest)
        for descriptor in (self._files, guest_ended):
            self._poller.register(descriptor, select.POLLIN)
        self._send(vm_wire.ACKNOWLEDGEMENT)
        while True:
            for descriptor, _ in self._poller.poll():
                if descriptor == self._files:
                    self._receive()
                    break  # It may have been an order to pause.
                if descriptor == guest_ended:
                    return
                try:
                    size = os.readv(descriptor, [self._outgoing])
                except BlockingIOError:
                    continue  # Its caller has been killed.
                if descriptor == self._system:
                    self._outgoing[_TOP_OF_ID] |= _UNOPENED
                self._send(self._outgoing[:size])

    def _send(self, message: bytes | memoryview) -> None:
        while message:
            message = message[os.write(self._files, message) :]

    def _receive(self) -> None:
        """A serial port yields a page at a time, whatever the messages' bounds."""
        incoming, filled, files = self._incoming, self._filled, self._files
        start, needed = 0, filled + 1
        while start < needed:
            while filled < needed:
                size = os.readv(files, [incoming[filled : needed + _PAGE]])
                if not size:
                    raise EOFError
                filled += size
            if filled - start < vm_wire.REPLY.size:
                break
            size, kind, unique = vm_wire.REPLY.unpack_from(incoming, start)
            if start + size > filled:
                if start:
                    break
                needed = size
                continue
            if unique:
                incoming[start + _TOP_OF_ID] &= ~_UNOPENED
                try:
                    os.write(
                        self._system if unique & vm_wire.UNOPENED else self._requests, incoming[start : start + size]
                    )
                except FileNotFoundError:
                    pass  # The kernel has given the request up.
            else:
                self._obey(kind, bytes(incoming[start + vm_wire.REPLY.size : start + size]))
            start, needed = start + size, filled
        self._filled = filled - start
        if self._filled:
            incoming[: self._filled] = incoming[start:filled]

    def _obey(self, kind: int, payload: bytes) -> None:
        # The guest is held too, so that it thaws no process before the clock and the randomness are new.
        if kind == vm_wire.PAUSE:
            os.kill(self._guest, signal.SIGSTOP)
        else:
            seed, settings = payload[8 : 8 + vm_wire.SEED_SIZE], payload[8 + vm_wire.SEED_SIZE :]
            time.clock_settime_ns(time.CLOCK_REALTIME, int.from_bytes(payload[:8], "little"))
            fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("<2i", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(self._random, _RNDRESEEDCRNG)
            os.kill(self._guest, signal.SIGCONT)
            if settings:
                self._requests = self._views[vm_sandbox.view_for(marshal.loads(settings))]
                self._to_guest.sendall(settings)
                self._to_guest.close()
        for requests in (self._requests, self._system):
            self._poller.register(requests, select.POLLIN * (kind == vm_wire.RESUME))
        self._send(vm_wire.ACKNOWLEDGEMENT)
