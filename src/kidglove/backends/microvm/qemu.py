"""Running, saving and restoring a QEMU machine. It has two serial ports, and neither a disk nor a network device."""

from __future__ import annotations

import json
import os
import select
import time

from kidglove.backends.microvm.machine import FILES_PORT, STREAM_PORT, TIMEOUT, Machine, socket_pair
from kidglove.core.linux.syscall import memfd_create
from kidglove.core.posix import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

    from kidglove.backends.microvm.machine import Shape

PROGRAM = "qemu-system-x86_64"
_PIECE = 1 << 16
_BOARDS = {
    "microvm": ("microvm,rtc=on", "virtio-serial-device"),
    "pc": ("pc,usb=off,vmport=off", "virtio-serial-pci"),
}
# The memory is a file of ours, which QEMU then leaves out of the state that it saves.
_CAPABILITIES = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]


def arguments(shape: Shape, memory: int, monitor: int, files: int) -> list[str]:
    """The three are descriptors. Init's stream is on standard input and output, and the console on the third."""
    board, serial = _BOARDS[shape.board]
    is_emulated = shape.accelerator == "tcg"
    options = [
        ("-machine", f"{board},memory-backend=ram"),
        ("-accel", "tcg,tb-size=128" if is_emulated else "kvm"),
        ("-cpu", "max,la57=off" if is_emulated else "host,vmx=off,svm=off"),
        ("-smp", str(shape.processors)),
        ("-m", f"{shape.memory >> 20}M"),
        ("-object", f"memory-backend-file,id=ram,size={shape.memory},mem-path=/proc/self/fd/{memory},share=on"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-nic", "none"),
        ("-display", "none"),
        ("-global", "virtio-mmio.force-legacy=false"),
        ("-chardev", f"socket,id=monitor,fd={monitor}"),
        ("-mon", "chardev=monitor,mode=control"),
        ("-chardev", "socket,id=console,fd=2"),
        ("-serial", "chardev:console"),
        ("-chardev", f"socket,id=files,fd={files}"),
        ("-chardev", "stdio,id=stream,signal=off"),
        ("-device", f"{serial},max_ports=3"),
        ("-device", f"virtserialport,chardev=files,nr={FILES_PORT}"),
        ("-device", f"virtserialport,chardev=stream,nr={STREAM_PORT}"),
    ]
    return [shape.program, "-nodefaults", "-no-user-config", "-no-reboot", *(word for pair in options for word in pair)]


class Qemu(Machine):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape = shape
        self._memory = memfd_create("vm")
        os.ftruncate(self._memory, shape.memory)
        self._monitor, self._its_monitor = socket_pair()
        self._heard = b""
        self._migration = ""

    def _start(self, stream: tuple[int, int], further: Sequence[str]) -> None:
        ours, theirs = socket_pair()
        self.attach(ours)
        try:
            passed = self._memory, self._its_monitor.fileno(), theirs.fileno()
            self.spawn([*arguments(self._shape, *passed), *further], stream, passed)
        finally:
            theirs.close()
            self._its_monitor.close()

    def _greet(self) -> None:
        self._ask("qmp_capabilities")
        self._ask("migrate-set-capabilities", capabilities=_CAPABILITIES)

    def boot(self, stream: tuple[int, int], kernel: str, initramfs: str, command_line: str, timeout: float) -> None:
        self._start(stream, ["-kernel", kernel, "-initrd", initramfs, "-append", command_line])
        self.await_boot(timeout)
        self._greet()

    def restore(self, stream: tuple[int, int], memory: int, devices: int) -> None:
        """From the two files that `save` wrote. The VM's memory is a copy, so it cannot change them."""
        self._start(stream, ["-incoming", "defer"])
        for start, end in _extents(memory):
            at = os.lseek(self._memory, start, os.SEEK_SET)
            while at < end:
                at += os.sendfile(self._memory, memory, at, end - at)
        self._greet()
        self._migrate("migrate-incoming", devices)
        self._ask("cont")

    def save(self, memory: int, devices: int) -> None:
        """Call while paused."""
        self._ask("stop")
        try:
            self._migrate("migrate", devices)
            nothing = bytes(_PIECE)
            for start, end in _extents(self._memory):
                for at in range(start, end, _PIECE):
                    piece = os.pread(self._memory, min(_PIECE, end - at), at)
                    if not nothing.startswith(piece) and os.pwrite(memory, piece, at) != len(piece):
                        raise self.failure("there is no room for the VM's memory")
        finally:
            self._ask("cont")

    def _migrate(self, command: str, state: int) -> None:
        self._migration = ""
        self._ask("getfd", state, fdname="state")
        self._ask(command, uri="fd:state")
        while self._migration not in ("completed", "failed", "cancelled"):
            self._next_message()
        if self._migration != "completed":
            raise self.failure("QEMU could not move the VM's state")

    def _ask(self, command: str, descriptor: int | None = None, **arguments: object) -> None:
        rights = [] if descriptor is None else [descriptor.to_bytes(4, "little")]
        request = json.dumps({"execute": command, "arguments": arguments}).encode()
        try:
            lent = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in rights]
            self._monitor.sendmsg([request], lent, socket.MSG_NOSIGNAL)
        except OSError:
            raise self.failure("QEMU stopped") from None
        while "return" not in (message := self._next_message()):
            if "error" in message:
                raise self.failure(f"QEMU refused {command} ({message['error'].get('desc')})")

    def _next_message(self) -> dict[str, Any]:
        deadline = time.monotonic() + TIMEOUT
        while b"\n" not in self._heard:
            if self.attend({self._monitor.fileno(): select.POLLIN}, deadline):
                try:
                    data = self._monitor.recv(_PIECE)
                except OSError:
                    data = b""
                if not data or len(self._heard) > _PIECE:
                    raise self.failure("QEMU stopped")
                self._heard += data
        line, _, self._heard = self._heard.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if message.get("event") == "MIGRATION":
            self._migration = message["data"]["status"]
        return message

    def close(self) -> None:
        super().close()
        self._monitor.close()
        self._its_monitor.close()
        os.close(self._memory)


def _extents(file: int) -> Iterator[tuple[int, int]]:
    """The parts of a file that are not holes."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError:
            return
        end = os.lseek(file, start, os.SEEK_HOLE)
        yield start, end
