"""What a VM boots with: a root that holds the guest and the kernel's modules, and a command line."""

from __future__ import annotations

import ctypes
import re
import stat
import struct
import time
from pathlib import Path

from kidglove.backends.microvm import kernel_store
from kidglove.backends.microvm.machine import Shape
from kidglove.backends.nested import payload
from kidglove.core.linux.settings import read_setting

_INIT = "kidglove.guest.vm_init"
_MONITOR = "kidglove.backends.microvm.monitor"
_COMMON = "console=ttyS0 quiet panic=-1 reboot=t lsm=landlock,yama audit=0 cryptomgr.notests nomodeset"
_BY_BOARD = {
    "microvm": "pci=off",
    "pc": "",
    "firecracker": "pci=off reboot=k i8042.noaux kidglove_channel=vsock",
}
_READ_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret


def guest() -> payload.Payload:
    return payload.payload(_INIT, _MONITOR)


def command_line(shape: Shape) -> str:
    """The kernel hands the variables, and all that follows the two dashes, to its first process."""
    emulated = for_emulation() if shape.accelerator == "tcg" else ""
    program, *options, code = guest().argv(_INIT)
    variables = [f"{name}={value}" for name, value in guest().environment().items()]
    arguments = [*options, f'"{code}"']
    return " ".join([_COMMON, _BY_BOARD[shape.board], emulated, *variables, f"rdinit={program}", "--", *arguments])


def for_emulation() -> str:
    """An emulator does not speculate, and its timers are too uneven for the kernel to measure the processor by."""
    return f"mitigations=off no_timer_check tsc=reliable tsc_early_khz={_counter_khz()}"


def _counter_khz() -> int:
    """The rate of the host's time-stamp counter, which an emulated VM's clock runs on. Linux does not publish it."""
    import mmap

    try:
        page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    except OSError:
        return round(1000 * float(re.findall(r"cpu MHz\s*: ([\d.]+)", read_setting("/proc/cpuinfo"))[0]))
    page.write(_READ_COUNTER)
    read = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    def sample() -> tuple[int, int]:
        """The one that was least disturbed, of a few."""
        tries = [(time.monotonic_ns(), read(), time.monotonic_ns()) for _ in range(10)]
        return min(tries, key=lambda each: each[2] - each[0])[:2]

    began, first = sample()
    time.sleep(0.05)
    ended, last = sample()
    return (last - first) * 10**6 // (ended - began)


def build() -> bytes:
    files = {f"{payload.FOLDER[1:]}/{path.name}": _loaded(path.read_bytes()) for path in Path(guest().folder).iterdir()}
    modules = {f"modules/{path.name}": path.read_bytes() for path in Path(kernel_store.kernel_folder()).glob("*.ko")}
    return archive(files | modules)


def _loaded(content: bytes) -> bytes:
    """A program without what follows its last segment. Debugging symbols would fill each VM's memory."""
    if not content.startswith(b"\x7fELF"):
        return content
    table, size, count = struct.unpack_from("<Q14x2H", content, 32)
    return content[: max(sum(struct.unpack_from("<8xQ16xQ", content, table + size * each)) for each in range(count))]


def archive(files: dict[str, bytes]) -> bytes:
    """In cpio's "newc" format."""
    folders = {str(parent) for name in files for parent in Path(name).parents} | {"dev"}
    entries = [(name, stat.S_IFDIR | 0o755, b"", 0, 0) for name in sorted(folders - {"."})]
    entries += [(name, stat.S_IFREG | 0o755, content, 0, 0) for name, content in files.items()]
    entries += [("dev/console", stat.S_IFCHR | 0o600, b"", 5, 1), ("TRAILER!!!", 0, b"", 0, 0)]
    packed = bytearray()
    for inode, (name, mode, content, major, minor) in enumerate(entries, 1):
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, major, minor, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * len(fields) % fields + name.encode() + b"\0", content):
            packed += part
            packed += bytes(-len(packed) % 4)
    return bytes(packed)
