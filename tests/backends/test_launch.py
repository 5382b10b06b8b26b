"""What a launch makes, and what it leaves when it fails."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, require

from kidglove import Policy, Sandbox, SandboxError
from kidglove.backends import launch, native
from kidglove.core import monitor
from kidglove.core.plan import HOST, Mount


@pytest.fixture(autouse=True)
def _native(home):
    require("native")


def own_cgroups():
    parents = [Path(parent.path) for parent in launch.cgroups().values()]
    return [each for parent in parents for each in parent.glob(f"kidglove-{os.getpid()}-*")]


def test_a_failed_launch_says_why_and_leaves_nothing(tmp_path, monkeypatch):
    plan, before = native.plan, own_cgroups()

    def with_a_missing_folder(*given, **named):
        made = plan(*given, **named)
        return made._replace(mounts=(*made.mounts, Mount(HOST, "/missing", str(tmp_path / "missing"))))

    monkeypatch.setattr(native, "plan", with_a_missing_folder)
    with pytest.raises(SandboxError, match=r"mounting /missing: .*No such file"):
        Sandbox()
    assert set(own_cgroups()) <= set(before)


def test_without_the_core_nothing_runs_and_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "PROGRAM", str(tmp_path / "kidglove-core"))
    with pytest.raises(SandboxError, match="Install kidglove again"):
        Sandbox()


@pytest.mark.parametrize("backend", ["native", "container"])
def test_a_sandboxs_cgroups_belong_to_its_client(backend):
    require(backend)
    if not launch.cgroups():
        pytest.skip("no cgroups are delegated to this user")
    with Sandbox(policy=Policy(backend=backend)):
        assert {file.stat().st_uid for group in own_cgroups() for file in group.iterdir()} == {os.geteuid()}


def test_no_two_sandboxes_share_a_namespace():
    seen = []
    with contextlib.ExitStack() as alive:  # The number of one that has ended may be given out again.
        for _ in range(3):
            box = alive.enter_context(Sandbox())
            seen += box.run("readlink /proc/self/ns/{user,net,ipc,uts,mnt,pid}").stdout.split()
    assert len(set(seen)) == 18


def test_init_is_confined_as_its_commands_are():
    script = "grep -E '^(Cap|Seccomp:|NoNew|[UG]id:|Groups)' /proc/%s/status"
    with Sandbox() as box:
        init, command = (box.run(script % each).stdout for each in (1, "self"))
    assert init == command and "Seccomp:\t2" in init and "CapBnd:\t0000000000000000" in init


def test_monitors_that_have_ended_do_not_pile_up():
    program = """import kidglove, os, time
for _ in range(20):
    kidglove.Sandbox().close()
time.sleep(0.5)
kidglove.Sandbox().close()
print(os.getpid(), flush=True)
input()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        pid = int(client.stdout.readline())

        def children():
            statuses = []
            for status in Path("/proc").glob("[0-9]*/status"):
                with contextlib.suppress(OSError):
                    statuses.append(status.read_text())
            return [each for each in statuses if f"\nPPid:\t{pid}\n" in each]

        eventually(lambda: len(children()) <= 2)
        client.communicate(b"\n")
