"""`kidglove vm prepare`, and the choice between KVM and emulation."""

import gzip
import lzma
import struct
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import kidglove, missing, write

from kidglove import Policy, Sandbox, SandboxError
from kidglove.backends.microvm import initramfs, kernel, kernel_store, snapshots
from kidglove.backends.microvm.backend import MicroVM
from kidglove.backends.microvm.machine import MachineError

PROGRAM = b"\x7fELF".ljust(18, b"\0") + b"\x3e\0 Linux version 6.1.0-test (nobody) "


def bzimage(payload):
    header = bytearray(1024)
    header[0x1F1], header[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<2I", header, 0x248, 0, len(payload) + 4)
    return bytes(header) + payload + struct.pack("<I", len(PROGRAM))


@pytest.fixture(autouse=True)
def qemu():
    if reason := MicroVM().why_not_installed():
        missing(reason)


def test_without_a_kernel_the_error_names_the_command():
    with pytest.raises(SandboxError, match="kidglove vm prepare"):
        Sandbox(policy=Policy(backend="microvm"))


@pytest.mark.parametrize("image", [PROGRAM, bzimage(gzip.compress(PROGRAM)), bzimage(lzma.compress(PROGRAM))])
def test_the_program_is_taken_out_of_a_kernel_image(image):
    assert kernel.extract(image, "vmlinuz") == PROGRAM


def test_modules_come_after_what_they_depend_on(tmp_path):
    write(tmp_path / "a/virtio_mmio.ko.xz", lzma.compress(b"\0depends=virtio,virtio-ring\0"))
    for name in ("b/virtio.ko", "b/virtio-ring.ko", "b/ext4.ko"):
        write(tmp_path / name, b"\0depends=\0")
    assert list(kernel.choose_modules(tmp_path, is_named=True)) == ["virtio", "virtio_ring", "virtio_mmio"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read"),
        (b"", "not an x86-64 kernel"),
        (b"!<arch>\nrubbish", "dpkg-deb"),
        (bzimage(b"\x1f\x8brubbish"), "damaged"),
        (bzimage(b"\x02\x21\x4c\x18\x05\0\0\0\xff\xff\xff\xff\xff"), "damaged"),
        (PROGRAM[:21], "not a Linux kernel"),
        (PROGRAM, "did not boot"),
    ],
    ids=["missing", "empty", "package", "gzip", "lz4", "another program", "unbootable"],
)
def test_a_bad_kernel_is_named_and_the_earlier_one_stays(tmp_path, content, said):
    write(Path(kernel_store.kernel_folder(), "kernel.json"), '{"release": "earlier", "digest": "0"}')
    if content is not None:
        write(tmp_path / "kernel", content)
    done = kidglove("vm", "prepare", "--kernel", "kernel", cwd=tmp_path)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (125, True, False), done.stderr
    assert kernel_store.kernel()["release"] == "earlier"
    assert list(Path(kernel_store.folder()).glob("draft-*")) == []


def test_cpio_reads_the_initramfs(tmp_path):
    archive = initramfs.archive({"a/b/odd": b"12345", "top": b""})
    subprocess.run(["busybox", "cpio", "-id", "a/b/odd", "top"], input=archive, cwd=tmp_path, check=True)
    assert ((tmp_path / "a/b/odd").read_bytes(), (tmp_path / "top").read_bytes()) == (b"12345", b"")


@pytest.mark.parametrize("boots", [True, False])
def test_kvm_is_used_only_after_a_trial_boot_whose_verdict_is_kept(monkeypatch, boots):
    trials = []

    def booted(shape, timeout):
        trials.append(shape.accelerator)
        if not boots:
            raise MachineError("no answer")
        return nullcontext()

    monkeypatch.setattr(snapshots, "why_kvm_is_closed", lambda: None)
    monkeypatch.setattr(snapshots, "booted", booted)
    assert {MicroVM().shape(Policy().limits).accelerator for _ in range(2)} == {"kvm" if boots else "tcg"}
    assert trials == ["kvm"]
    MicroVM().why_emulated(again=True)
    assert trials == ["kvm"] * 2
