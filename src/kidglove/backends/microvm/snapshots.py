"""Boot snapshots: a VM of each shape is booted once, and every sandbox starts as a copy of it.

Only kidglove's own code has run in such a VM, so it is booted with no confinement beyond QEMU's.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kidglove.backends.microvm import initramfs, kernel_store
from kidglove.backends.microvm.machine import TIMEOUT, MachineError, Shape, socket_pair
from kidglove.backends.microvm.qemu import Qemu
from kidglove.core import monitor
from kidglove.errors import SandboxError
from kidglove.policy.paths import write_atomically
from kidglove.text import printable

_MOST_KEPT = 8
_DAY = 24 * 3600
_KVM_TIMEOUT = 5.0
_TRIAL_MEMORY = 256 << 20


def fingerprint(shape: Shape) -> str:
    """Of all that must be the same for a VM's memory to be restored."""
    return _digest(shape._asdict(), kernel_store.stamp(shape.program), build())


def build() -> str:
    """It changes with what kidglove puts into a VM."""
    return _digest(monitor.digest(), b"".join(initramfs.boot_plan([])).hex())


def _digest(*parts: object) -> str:
    with open("/proc/cpuinfo") as facts:  # A home may be shared by several machines.
        processor = next((line for line in facts if line.startswith("model name")), "")
    return hashlib.sha256(json.dumps([*parts, kernel_store.kernel(), processor]).encode()).hexdigest()[:16]


@contextmanager
def booted(shape: Shape, timeout: float = TIMEOUT) -> Iterator[Qemu]:
    """A VM whose init is ready to become a sandbox."""
    ours, theirs = socket_pair()
    with closing(ours), closing(theirs), closing(Qemu(shape)) as machine:
        with tempfile.NamedTemporaryFile(dir=kernel_store.folder(), prefix="draft-") as root:
            root.write(initramfs.build())
            root.flush()
            stream, kernel = (theirs.fileno(), theirs.fileno()), f"{kernel_store.kernel_folder()}/vmlinux"
            machine.boot(stream, kernel, root.name, initramfs.command_line(shape), timeout)
        yield machine


def for_shape(shape: Shape, tell: Callable[[str], None] = lambda _: None) -> str:
    """The folder with its `memory` and `devices`, or for Firecracker its `vmlinux` and `initramfs`."""
    folder = Path(kernel_store.folder(), f"boot-{fingerprint(shape)}")
    if not folder.exists():
        with kernel_store.locked(), tempfile.TemporaryDirectory(dir=kernel_store.folder(), prefix="draft-") as draft:
            if not folder.exists():
                tell(f"making the boot files for a VM of {shape.memory >> 20} MiB")
                _make(shape, Path(draft, "boot")).rename(folder)
                _tidy(folder.parent)
    os.utime(folder)
    return str(folder)


def _tidy(store: Path) -> None:
    unused = sorted(store.glob("boot-*"), key=lambda each: each.stat().st_mtime)[:-_MOST_KEPT]
    abandoned = [each for each in store.glob("draft-*") if each.stat().st_mtime < time.time() - _DAY]
    for each in (*unused, *abandoned):
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def _make(shape: Shape, folder: Path) -> Path:
    folder.mkdir()
    if shape.board == "firecracker":
        (folder / "initramfs").write_bytes(initramfs.build())
        shutil.copyfile(f"{kernel_store.kernel_folder()}/vmlinux", folder / "vmlinux")
    else:
        try:
            with (
                booted(shape) as machine,
                open(folder / "memory", "wb") as memory,
                open(folder / "devices", "wb") as devices,
            ):
                machine.save(memory.fileno(), devices.fileno())
        except MachineError as error:
            raise SandboxError(
                f"the VM did not boot ({printable(str(error))}): `kidglove vm prepare` fetches a kernel that does"
            ) from None
    # Root's sandboxes read it as another user. The state folder above keeps everyone else out.
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


def why_kvm_is_closed() -> str | None:
    if os.access("/dev/kvm", os.R_OK | os.W_OK):
        return None
    return "this user may not open /dev/kvm" if os.path.exists("/dev/kvm") else "this host has no /dev/kvm"


def why_not_kvm(program: str, *, again: bool = False) -> str | None:
    """Some nested hosts have a /dev/kvm on which no stock kernel boots, so only a timed boot can tell."""
    if reason := why_kvm_is_closed():
        return reason
    path, key = f"{kernel_store.folder()}/kvm.json", _digest(kernel_store.stamp(program), os.uname().release)
    verdicts = None if again else kernel_store.read_json(path)
    if not isinstance(verdicts, dict) or key not in verdicts:
        with kernel_store.locked():
            try:
                with booted(Shape(program, "microvm", "kvm", _TRIAL_MEMORY, 1), _KVM_TIMEOUT):
                    verdicts = {key: ""}
            except MachineError as error:
                verdicts = {key: f"a trial boot under KVM failed ({error})"}
            write_atomically(path, json.dumps(verdicts).encode())
    return printable(str(verdicts[key])) or None
