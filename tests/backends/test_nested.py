"""What the rungs with a runtime have in common, beyond the conformance suite."""

import os
from pathlib import Path

import pytest
from image_fixtures import busybox_archive, busybox_image, host_image, image_store  # noqa: F401
from support import IS_ROOT, eventually, processes_with, write

from kidglove import Policy, PolicyError, Sandbox, SandboxError

pytestmark = pytest.mark.parametrize("backend", ["container", "gvisor"])

COUNTER = (
    "secret=$RANDOM$RANDOM; while :; do echo $secret $((++count)) > /tmp/next; mv /tmp/next /tmp/now; sleep 0.05; done"
)


def test_an_image_needs_neither_python_nor_glibc(sandbox, busybox_image):  # noqa: F811
    result = sandbox(image=busybox_image).run(
        "! command -v python3 && ! ls /lib*/ld-* && echo new > /etc/x && cat /etc/x"
    )
    assert (result.exit_code, result.stdout) == (0, "new\n")


def test_an_image_cannot_put_code_into_the_guest(sandbox, host_image):  # noqa: F811
    box = sandbox(image=host_image)
    assert box.run("echo /tmp/mine.so > /etc/ld.so.preload").exit_code != 0
    assert box.run("echo /tmp/mine.so > /etc/another.preload").exit_code == 0


def test_the_runtime_sees_no_more_of_the_host_than_the_sandbox(sandbox, project, outside):
    write(project / ".env", "TOKEN=canary\n")
    before = set(processes_with("/bundle"))
    sandbox(project).run("true")
    ours = [pid for pid in set(processes_with("/bundle")) - before if Path(f"/proc/{pid}/root/view{project}").exists()]
    assert ours
    for pid in ours:
        root = Path(f"/proc/{pid}/root")
        assert (root / f"view{project}/.env").read_text() == "TOKEN=\n"
        assert not any((root / each).exists() for each in (str(outside)[1:], "etc/shadow", "view/proc/props"))
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert not IS_ROOT or Path(f"/proc/{pid}").stat().st_uid != 0


def test_a_process_goes_on_after_a_snapshot_with_memory(sandbox, backend):
    box = sandbox()
    box.start(COUNTER)

    def counted(where):
        secret, count = eventually(lambda: where.run("cat /tmp/now").stdout).split()
        return secret, int(count)

    secret, before = counted(box)
    if backend == "container" or not IS_ROOT:
        with pytest.raises((PolicyError, SandboxError), match="only files"):
            box.snapshot(memory=True)
        return
    saved = box.snapshot(memory=True)
    with Sandbox(policy=Policy(backend=backend), snapshot=saved) as twin:
        for each in (box, twin):
            now = counted(each)[1]
            assert now >= before
            eventually(lambda each=each, now=now: counted(each)[1] > now)
            assert counted(each)[0] == secret
        twin.reset(twin.snapshot())  # Memory is not inherited by a snapshot that did not ask for it.
        assert twin.run("pgrep -f 'secret=[$]RANDOM'").stdout == ""
