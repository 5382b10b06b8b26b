"""The runtime that the shim starts. It runs the VM, serves it the view, and saves it when asked.

It and the hypervisor hold only the rights of a native sandbox's command, under the same system call filter.
"""

from __future__ import annotations

import json
import marshal
import os
import resource
import select
import sys

from kidglove.backends.microvm.file_server import FileServer
from kidglove.backends.microvm.firecracker import Firecracker
from kidglove.backends.microvm.machine import Machine, MachineError, Shape
from kidglove.backends.microvm.qemu import Qemu
from kidglove.core.plan import EXCHANGE, MEMORY, SAVED, VIEW
from kidglove.core.posix import signal, socket

SETTINGS = "/settings"
BOOT = "/boot"  # the folder of `snapshots.for_shape`
_STREAM = (0, 1)
_SAVE_SOCKET = b"\0kidglove-save"  # in the monitor's network, which the VM is not part of
_FORMAT = 1
_PARTS = ("memory", "devices", "removed", "files.json")


def main() -> None:
    try:
        _ask_to_save() if sys.argv[1:] == ["save"] else _run()
    except (MachineError, OSError) as error:
        sys.exit(str(error))


def _run() -> None:
    with open(SETTINGS, "rb") as file:
        settings = marshal.load(file)
    shape = Shape(**settings["shape"])
    server = FileServer(os.open(VIEW, os.O_PATH), settings["live"], has_users=settings["has_users"])
    os.umask(0)  # The VM's kernel has applied the command's.
    view = 1 + settings["has_users"]
    if shape.board == "firecracker":
        firecracker = Firecracker(shape, "/tmp")
        firecracker.serve = server.answer
        stream = firecracker.boot(BOOT, settings["command_line"])
        _limit_files(settings["largest_file"])
        firecracker.resume(view)
        _relay(firecracker, stream)
    machine = Qemu(shape)
    machine.serve = server.answer
    goes_on = _restore_files(server, settings["fingerprint"])
    folder = SAVED if goes_on else BOOT
    with open(f"{folder}/memory", "rb") as memory, open(f"{folder}/devices", "rb") as devices:
        machine.restore(_STREAM, memory.fileno(), devices.fileno())
    _limit_files(settings["largest_file"])
    machine.resume(0 if goes_on else view)
    requests = socket.socket(socket.AF_UNIX)
    requests.bind(_SAVE_SOCKET)
    requests.listen(1)
    while True:
        if machine.attend({requests.fileno(): select.POLLIN}):
            with open(requests._accept()[0], "wb") as caller:  # type: ignore[attr-defined]
                _limit_files(None)
                _save(machine, server, settings["fingerprint"])
                _limit_files(settings["largest_file"])
                caller.write(b".")


def _limit_files(largest: int | None) -> None:
    """The VM's memory is a file too, so the disk limit's share of this comes only once that is written."""
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest if largest and largest < hard % 2**64 else hard, hard))


def _restore_files(server: FileServer, fingerprint: str) -> bool:
    """False if there is no saved memory to go on from."""
    try:
        with open(f"{SAVED}/files.json", "rb") as file:
            saved = json.load(file)
    except FileNotFoundError:
        return False
    if (saved["version"], saved["machine"]) != (_FORMAT, fingerprint):
        raise MachineError("the snapshot's memory was saved by a VM of another size or build")
    server.nodes.restore(saved["nodes"])
    with open(f"{SAVED}/removed", "rb") as removed:
        server.files.restore(saved["open"], server.nodes, removed.fileno())
    return True


def _save(machine: Qemu, server: FileServer, fingerprint: str) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    parts = memory, devices, removed, table = [os.open(f"{EXCHANGE}/{MEMORY}/{name}", flags, 0o600) for name in _PARTS]
    machine.pause()
    machine.save(memory, devices)
    saved = {"version": _FORMAT, "machine": fingerprint, "nodes": server.nodes.saved()}
    with open(table, "w", closefd=False) as file:
        file.write(json.dumps(saved | {"open": server.files.saved(removed)}))
    for part in parts:
        os.close(part)
    machine.resume()


def _ask_to_save() -> None:
    requests = socket.socket(socket.AF_UNIX)
    requests.connect(_SAVE_SOCKET)
    if not requests.recv(1):
        sys.exit(1)


def _relay(machine: Machine, stream: socket.socket) -> None:
    """Between the shim's pipes and init's vsock connection."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    targets = {_STREAM[0]: stream.fileno(), stream.fileno(): _STREAM[1]}
    held = dict.fromkeys(targets, b"")
    for target in targets.values():
        os.set_blocking(target, False)
    while True:
        wanted: dict[int, int] = {}
        for source, target in targets.items():
            awaited, event = (target, select.POLLOUT) if held[source] else (source, select.POLLIN)
            wanted[awaited] = wanted.get(awaited, 0) | event
        ready = machine.attend(wanted)
        for source, target in targets.items():
            if not held[source] and ready.get(source, 0) & ~select.POLLOUT:
                held[source] = os.read(source, 1 << 18)
                if not held[source]:
                    raise machine.failure("the VM stopped")
            try:
                held[source] = held[source] and held[source][os.write(target, held[source]) :]
            except BlockingIOError:
                pass


if __name__ == "__main__":
    main()
