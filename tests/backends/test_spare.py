"""The keeper that is forked ahead."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, require

from kidglove import Policy, Sandbox
from kidglove.backends.launcher.source import zygote

CONFINEMENT = "id; cat /proc/self/uid_map; grep -E '^(Cap|Seccomp|NoNew)' /proc/self/status; cut -d: -f1 /proc/net/dev"


@pytest.fixture(autouse=True)
def _native(home):
    require("native")


def spare_of(zygote_pid):
    """Its id and its network's name. Of the zygote's children, it alone holds a network that it is not in."""
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"\nPPid:\t{zygote_pid}\n" in status.read_text():
                process = status.parent
                held = [name for name in map(os.readlink, (process / "fd").iterdir()) if name.startswith("net:")]
                if held and os.readlink(process / "ns/net") == os.readlink("/proc/self/ns/net"):
                    return int(process.name), held[0]
        except OSError:
            continue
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


def test_a_spare_serves_one_sandbox_which_is_confined_like_any_other():
    _, network = spare()
    with Sandbox() as ahead:
        assert network_of(ahead) == network
        pid, _ = eventually(lambda: spare_of(zygote.start()))
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_gone(pid))
        with Sandbox() as usual:
            assert network_of(usual) not in (network, os.readlink("/proc/self/ns/net"))
            assert ahead.run(CONFINEMENT).stdout == usual.run(CONFINEMENT).stdout != ""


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
        finally:
            owner.kill()
    eventually(lambda: is_gone(pid))
