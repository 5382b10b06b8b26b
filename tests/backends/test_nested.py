"""What the back ends with a runtime have in common, beyond the conformance suite."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from image_fixtures import busybox_archive, busybox_image, host_image, image_store  # noqa: F401
from support import IS_ROOT, attempted, eventually, fails_inside, processes_with, write

from kidglove import Policy, PolicyError, Sandbox, SandboxError
from kidglove.backends import native, nested
from kidglove.core.monitor import PROGRAM
from kidglove.core.plan import INIT
from kidglove.host import system

pytestmark = pytest.mark.parametrize("backend", ["container", "gvisor"])

COUNTER = (
    "secret=$RANDOM$RANDOM; while :; do echo $secret $((++count)) > /tmp/next; mv /tmp/next /tmp/now; sleep 0.05; done"
)


def test_an_image_needs_neither_python_nor_glibc(sandbox, busybox_image):  # noqa: F811
    result = sandbox(image=busybox_image).run(
        "! command -v python3 && ! ls /lib*/ld-* && echo new > /etc/x && cat /etc/x"
    )
    assert (result.exit_code, result.stdout) == (0, "new\n")


def test_an_image_cannot_put_code_into_init(sandbox, host_image):  # noqa: F811
    box = sandbox(image=host_image)
    box.write_file("/etc/ld.so.preload", "/planted.so\n")
    box.reset(box.snapshot())
    # The image's own programs obey that file. Init has no loader that could, and its program cannot be replaced.
    assert "/planted.so" in box.run("true").stderr
    started = box.run([INIT]).stderr
    assert "a part of kidglove" in started and "/planted.so" not in started
    assert "cannot create" in box.run(f"cp -f /bin/true {INIT} || cp /bin/true {INIT}").stderr
    assert box.read_file(INIT) == Path(PROGRAM).read_bytes()


def test_the_runtime_sees_no_more_of_the_host_than_the_sandbox(sandbox, project, outside):
    write(project / "private/f", "canary\n")
    before = set(processes_with("/bundle"))
    sandbox(project, filesystem={"hide": ["./private"]}).run("true")
    ours = [pid for pid in set(processes_with("/bundle")) - before if Path(f"/proc/{pid}/root/view{project}").exists()]
    assert ours
    for pid in ours:
        root = Path(f"/proc/{pid}/root")
        assert not os.path.exists(root / f"view{project}/private/f")
        assert not any((root / each).exists() for each in (str(outside)[1:], "etc/shadow", "view/proc/placeholders"))
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert not IS_ROOT or Path(f"/proc/{pid}").stat().st_uid != 0


def test_a_process_goes_on_after_a_snapshot_with_memory(monkeypatch, sandbox, backend):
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
        assert twin.run("pgrep -cf 'secret=[$]RANDOM'").stdout == "0\n"
    monkeypatch.setattr("kidglove.core.monitor.digest", lambda: "later")
    with pytest.warns(RuntimeWarning, match="memory cannot be restored"):
        box.reset(saved)
    assert box.run("cut -d' ' -f1 /tmp/now; pgrep -f 'secret=[$]RANDOM'").stdout == f"{secret}\n"


@pytest.mark.parametrize(
    "use", ["exec 3>x; rm x", "mkdir d; cd d; rmdir ../d", "cp /bin/sleep x; ./x 999 & sleep 0.5; rm x"]
)
def test_memory_that_cannot_be_saved_is_refused_and_the_sandbox_lives_on(sandbox, backend, use):
    if backend != "gvisor" or not IS_ROOT:
        pytest.skip("memory is kept only by gvisor, with a range of user ids")
    box = sandbox()
    process = box.start(f"cd /tmp; {use}; touch /tmp/ready; sleep 999")
    box.start("exec 3>/dev/shm/x; rm /dev/shm/x; sleep 999")  # gVisor's own files are no obstacle
    eventually(lambda: box.run("test -e /tmp/ready").exit_code == 0)
    with pytest.raises(SandboxError, match=r"process \d+ still uses the deleted /tmp/[xd]"):
        box.snapshot(memory=True)
    process.kill()
    process.wait()
    box.snapshot(memory=True)
    assert box.run("pgrep -c sleep").stdout == "1\n"


def runtime_of(box):
    """The ids of a sandbox's runtime and of its shim."""
    mark = os.urandom(8).hex()
    box.run(f"touch /tmp/{mark}")
    parents = {
        int(pid): int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        for pid in processes_with("/bundle")
        if os.path.exists(f"/proc/{pid}/root/view/tmp/{mark}")
    }
    return next((pid, parent) for pid, parent in parents.items() if parent not in parents)


def test_the_runtime_cannot_trace_the_shim(sandbox):
    """The kernel gives an untraceable process's entries in /proc to the host's root."""
    runtime, shim = runtime_of(sandbox())
    assert os.stat(f"/proc/{runtime}/mem").st_uid != 0
    assert os.stat(f"/proc/{shim}/mem").st_uid == 0


def test_the_runtime_is_spared_needless_work_and_cannot_change_its_own_file(sandbox, backend):
    box = sandbox()
    runtime, _ = runtime_of(box)
    flags = os.statvfs(f"/proc/{runtime}/exe").f_flag
    assert flags & os.ST_RDONLY
    if backend == "gvisor":
        assert int(Path(f"/proc/{runtime}/status").read_text().partition("FDSize:")[2].split()[0]) >= 1024
    elif runc := nested.installed("runc"):
        assert flags == os.statvfs(runc).f_flag | os.ST_RDONLY
    assert box.run("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]


def test_a_workspace_in_a_system_folder_reaches_the_runtime_only_through_the_view(sandbox, monkeypatch):
    shared = Path(tempfile.mkdtemp(dir="/var/tmp"))
    try:
        shared.chmod(0o755)
        for name in ("app/.env", "hidden", "tool"):
            write(shared / name, "TOKEN=canary\n")
        host = system.describe()
        monkeypatch.setattr(system, "describe", lambda: host._replace(folders=(*host.folders, str(shared))))
        monkeypatch.setattr(system, "FOLDERS", (*system.FOLDERS, str(shared)))
        monkeypatch.setattr(nested, "_NOT_IN_JAIL", ("/etc",))
        runtime, _ = runtime_of(sandbox(shared / "app", filesystem={"hide": [str(shared / "hidden")]}))
        jailed = Path(f"/proc/{runtime}/root{shared}")
        assert (jailed / "tool").read_text() == "TOKEN=canary\n"
        assert (jailed / "hidden").stat().st_size == 0
        assert not os.path.exists(jailed / "app/.env")
    finally:
        shutil.rmtree(shared)


@pytest.mark.skipif(not IS_ROOT, reason="only user 0 owns the kernel's files")
def test_root_without_id_mapping_cannot_touch_the_kernels_files(sandbox, backend, monkeypatch):
    if backend == "gvisor":
        pytest.skip("its /proc is its own")
    monkeypatch.setattr(native, "can_shift_root", lambda: False)
    box = sandbox()
    assert Path("/proc/vmallocinfo").read_text()
    assert attempted(box, "cat /proc/vmallocinfo").stdout == ""
    assert "chmod: changing permissions" in fails_inside(box, "chmod 444 /proc/meminfo").stderr  # the mode that it has


def test_ctrl_c_ends_the_foreground_job_and_no_other(sandbox):
    box = sandbox()
    shell = box.start(["bash", "--norc", "-i"], pty=True, timeout=60)
    shell.write("sleep 998 &\nsleep 999\n")
    eventually(lambda: box.run(["pgrep", "-fx", "sleep 999"]).exit_code == 0)
    shell.write("\x03")
    eventually(lambda: box.run(["pgrep", "-fx", "sleep 999"]).exit_code == 1)
    assert box.run(["pgrep", "-fx", "sleep 998"]).exit_code == 0
