"""The keeper and the guest that are forked ahead."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import eventually, require

from kidglove import Policy, Sandbox, SandboxError
from kidglove.backends import launch, native
from kidglove.backends.launcher.source import zygote
from kidglove.core.plan import HOST, Mount, Plan

CONFINEMENT = """echo $$; id; hostname; grep -hv locks /proc/self/{uid_map,cgroup,limits}; cut -d: -f1 /proc/net/dev
grep -hE '^(Cap|Seccomp|NoNew|Umask|.id:|Groups|Sig[BI])' /proc/{1,self}/status; ls /proc/self/fd /../..
cut -d ' ' -f 5,6 /proc/self/mountinfo | sort"""


@pytest.fixture(autouse=True)
def _native(home):
    require("native")


def children_of(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


def spare_of(zygote_pid):
    """Its id and its network's name. Of the zygote's children, it alone has a network of its own but no mounts."""
    for pid in children_of(zygote_pid):
        with contextlib.suppress(OSError):
            network, mounts = (os.readlink(f"/proc/{pid}/ns/{name}") for name in ("net", "mnt"))
            has_our_mounts = mounts == os.readlink("/proc/self/ns/mnt")
            if has_our_mounts and network != os.readlink("/proc/self/ns/net") and children_of(pid):
                return pid, network
    return None


def spare():
    for _ in range(2):
        Sandbox().close()
    return eventually(lambda: spare_of(zygote.start()))


def network_of(box):
    return box.run("readlink /proc/self/ns/net").stdout.strip()


def is_gone(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("victim", ["keeper", "guest"])
def test_a_spare_serves_one_sandbox_which_is_confined_like_any_other(tmp_path, victim):
    (project := tmp_path / "project").mkdir()
    if os.geteuid() == 0:
        os.chown(project, 1234, 1234)  # which takes a further user namespace
    _, network = spare()
    with Sandbox(project) as ahead:
        assert network_of(ahead) == network
        keeper, _ = eventually(lambda: spare_of(zygote.start()))
        (guest,) = children_of(keeper)
        os.kill(keeper if victim == "keeper" else guest, signal.SIGKILL)
        eventually(lambda: is_gone(guest))
        with Sandbox(project) as usual:
            assert network_of(usual) not in (network, os.readlink("/proc/self/ns/net"))
            assert ahead.run(CONFINEMENT).stdout == usual.run(CONFINEMENT).stdout != ""


def test_a_spare_says_why_its_sandbox_cannot_start(tmp_path, monkeypatch):
    keeper, _ = spare()
    (guest,) = children_of(keeper)
    plan = native.plan

    def with_a_missing_folder(*given, **named):
        made = plan(*given, **named)
        return made._replace(mounts=(*made.mounts, Mount(HOST, "/missing", str(tmp_path / "missing"))))

    monkeypatch.setattr(native, "plan", with_a_missing_folder)
    with pytest.raises(SandboxError, match=r"mounting /missing: .*No such file"):
        Sandbox()
    assert is_gone(guest)


@pytest.mark.parametrize("backend", ["native", "native, from a spare", "container"])
def test_a_sandboxs_cgroups_belong_to_its_owner(backend, monkeypatch):
    require(name := backend.partition(",")[0])
    if not launch.cgroups():
        pytest.skip("no cgroups are delegated to this user")
    if "spare" in backend:
        spare()
    else:
        monkeypatch.setattr(Plan, "suits_spare", lambda *_, **__: False)
    with Sandbox(policy=Policy(backend=name)):
        parents = [Path(parent.path) for parent in launch.cgroups().values()]
        files = [file for parent in parents for file in parent.glob(f"kidglove-{os.getpid()}-*/*")]
        assert {file.stat().st_uid for file in files} == {os.geteuid()}


def test_no_two_sandboxes_share_a_namespace():
    seen = []
    with contextlib.ExitStack() as alive:  # The number of one that has ended may be given out again.
        for _ in range(3):
            spare()
            box = alive.enter_context(Sandbox())
            seen += box.run("readlink /proc/self/ns/{user,net,ipc,uts,mnt,pid}").stdout.split()
    assert len(set(seen)) == 18


def test_the_first_keeper_is_forked_while_its_plan_is_being_made():
    program = """from kidglove import Sandbox
from kidglove.backends.launcher.source import zygote
from kidglove.backends.native import Native
plan = Native.plan
Native.plan = lambda *given, **named: (print(zygote.start(), flush=True), input(), plan(*given, **named))[-1]
print(Sandbox().run("readlink /proc/self/ns/net").stdout.strip())"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        its_zygote = int(owner.stdout.readline())
        _, network = eventually(lambda: spare_of(its_zygote))
        assert owner.communicate("\n\n")[0].split()[-1] == network


def test_a_spare_is_left_alone_by_a_back_end_without_namespaces():
    require("landlock")
    waiting = spare()
    with Sandbox(policy=Policy(backend="landlock")) as box:
        assert box.run("true").exit_code == 0
    assert spare_of(zygote.start()) == waiting


def test_a_back_end_with_a_runtime_asks_for_no_spare(monkeypatch):
    require("container")
    asked = []
    for wish in ("expect_first", "expect_more"):
        monkeypatch.setattr(zygote, wish, partial(asked.append, wish))
    Sandbox(policy=Policy(backend="container")).close()
    assert asked == []
    Sandbox().close()
    assert asked == ["expect_first", "expect_more"]


def test_a_spare_serves_an_image():
    spare()
    with Sandbox(policy=Policy(image="host")) as box:
        assert box.run("id -u").stdout == "0\n"
        assert network_of(box) != os.readlink("/proc/self/ns/net")


def test_a_spare_ends_with_its_owner():
    program = """from kidglove import Sandbox
from kidglove.backends.launcher.source import zygote
Sandbox().close(), Sandbox().close()
print(zygote.start(), flush=True)
input()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            its_zygote = int(owner.stdout.readline())
            pid, _ = eventually(lambda: spare_of(its_zygote))
            (guest,) = children_of(pid)
        finally:
            owner.kill()
    eventually(lambda: is_gone(pid) and is_gone(guest))
