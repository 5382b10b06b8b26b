"""Firecracker cannot run where these tests do, so a stand-in takes its place. That leaves the guest's vsock untried."""

from contextlib import closing
from pathlib import Path

import pytest
from support import write

from kidglove import Policy, PolicyError, Sandbox, SandboxError
from kidglove.backends.microvm import backend, initramfs, kernel_store, qemu, snapshots
from kidglove.backends.microvm.backend import MicroVM
from kidglove.backends.microvm.firecracker import Firecracker
from kidglove.backends.microvm.machine import MachineError, Shape
from kidglove.backends.nested import installed
from kidglove.core.plan import HOST, Mount

POLICY = Policy(backend="microvm:firecracker", limits={"memory": "100M"})


@pytest.fixture
def stand_in(tmp_path):
    code = Path(__file__).with_name("firecracker_stand_in.py").read_text()
    code = code.replace('EMULATION = ""', f"EMULATION = {initramfs.for_emulation()!r}")
    program = write(tmp_path / "firecracker", code.replace('QEMU = ""', f"QEMU = {installed(qemu.PROGRAM)!r}"))
    program.chmod(0o755)
    return str(program)


def test_it_is_called_unverified_and_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(backend, "installed", lambda _: None)
    assert MicroVM().is_verified and not MicroVM("firecracker").is_verified
    with pytest.raises(SandboxError, match="install firecracker"):
        Sandbox(policy=POLICY)


def test_a_refused_request_is_reported_in_its_words(stand_in, tmp_path_factory):
    shape = Shape(stand_in, "firecracker", "kvm", 256 << 20, 1)
    machine = Firecracker(shape, str(tmp_path_factory.mktemp("s")))
    with closing(machine), pytest.raises(MachineError, match=r"refused /boot-source .*kernel_image_path"):
        machine.boot("/nowhere", "")


@pytest.mark.timeout(600)
def test_a_sandbox_runs_through_the_api_after_its_self_test(prepared_vm, stand_in, monkeypatch):
    def with_stand_in(self, spec, plan):
        made = runtime(self, spec, plan)
        return made._replace(jail=(*made.jail, Mount(HOST, "/firecracker", stand_in)))

    runtime = MicroVM.runtime
    monkeypatch.setattr(MicroVM, "runtime", with_stand_in)
    monkeypatch.setattr(backend, "installed", lambda _: "/firecracker")
    monkeypatch.setattr(backend, "_KVM", "/dev/null")
    monkeypatch.setattr(snapshots, "why_kvm_is_closed", lambda: None)
    with Sandbox(policy=POLICY) as box:
        data = bytes(range(256)) * 4000
        assert (
            box.run("uname -r; cat", stdin=data).stdout_bytes == f"{kernel_store.kernel()['release']}\n".encode() + data
        )
        with pytest.raises(PolicyError, match="keeps only files"):
            box.snapshot(memory=True)
