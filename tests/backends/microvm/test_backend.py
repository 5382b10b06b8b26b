"""What is particular to a virtual machine. The rest is in the conformance suite."""

import os
import time
from pathlib import Path

import pytest
from support import kidglove, processes_with, unsandboxed, write
from vm_fixtures import RUNS_ALL

from kidglove import Policy, PolicyError, Sandbox
from kidglove.backends.microvm import kernel_store
from kidglove.backends.microvm.backend import MicroVM

pytestmark = [pytest.mark.usefixtures("prepared_vm"), pytest.mark.timeout(600)]

# Its count is only in memory. Each line that it reads makes it say the count, the time and fresh random bytes.
COUNTER = r"""mkfifo ask told
(exec 3<>ask 4>>log 5<>removed; echo held >&5; rm removed
 while read -u 3; do
   echo $((++count)) >&4; echo $count $EPOCHSECONDS $SRANDOM$SRANDOM $(</proc/self/fd/5) > told
 done) >/dev/null 2>&1 &"""


@pytest.fixture
def backend():
    return "microvm"


def out(box, script, **options):
    result = box.run(script, timeout=200, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_the_vm_has_its_own_kernel_and_no_network_device_or_disk(project):
    script = "uname -r; tail -n +3 /proc/net/dev | cut -d: -f1; cat /proc/partitions"
    done = kidglove("run", "--backend", "microvm", "-c", script, cwd=project)
    assert done.stdout.split() == [kernel_store.kernel()["release"], "lo"]
    assert unsandboxed(script, project).stdout.split() != done.stdout.split()
    assert ("the VM is emulated" in done.stderr) == bool(MicroVM().why_emulated())


def test_the_hypervisor_is_confined_and_ends_with_the_sandbox(sandbox):
    def hypervisors():
        return {pid for pid in processes_with("virtserialport") if is_descendant(pid)}

    box = sandbox()
    (pid,) = hypervisors()
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert [row.split(":")[0].strip() for row in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]] == ["lo"]
    box.close()
    assert not hypervisors()


def is_descendant(pid):
    while pid > 1 and pid != os.getpid():
        try:
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            return False
    return pid == os.getpid()


def test_copies_of_the_boot_snapshot_share_neither_clock_nor_randomness(sandbox):
    seen = set()
    for _ in range(2):
        began = time.time()
        now, *random = out(
            sandbox(), "echo $EPOCHREALTIME $SRANDOM$SRANDOM $(</proc/sys/kernel/random/boot_id)"
        ).split()
        assert began - 1 < float(now) < time.time() + 1
        seen.update(random)
    assert len(seen) == 4


def test_a_process_in_a_vm_goes_on_after_a_reset_and_in_a_copy(sandbox):
    def ask(box):
        began = time.time()
        count, now, random, removed = out(box, "echo > ask; echo $(<told)").split()
        assert began - 2 < int(now) < time.time() + 1 and removed == "held" and random not in seen
        seen.add(random)
        return int(count)

    box, seen = sandbox(), set()
    out(box, COUNTER)
    assert ask(box) == 1
    saved = box.snapshot(memory=True)
    assert [ask(box), ask(box)] == [2, 3]
    box.reset(saved)
    assert (ask(box), box.read_file("log")) == (2, b"1\n2\n")
    with Sandbox(policy=Policy(backend="microvm"), snapshot=saved) as twin:
        assert [ask(twin), ask(box), ask(twin)] == [2, 3, 3]


FILE_WORK = """python3 -S - <<'END'
import fcntl, mmap, os
held = os.open("removed", os.O_RDWR | os.O_CREAT); os.unlink("removed"); os.write(held, b"abc"); os.fchmod(held, 0o600)
print(os.fstat(held).st_size, os.fstat(held).st_nlink, os.pread(held, 9, 0))
file = os.open("mapped", os.O_RDWR | os.O_CREAT); os.ftruncate(file, 300_000)
with mmap.mmap(file, 0) as shared:
    shared[-3:] = b"end"
os.link("mapped", "twin"); os.utime("twin", ns=(1, -2)); os.unlink("mapped")
print(os.stat("twin").st_mtime_ns, os.stat("twin").st_ino == os.fstat(file).st_ino, open("twin", "rb").read()[-4:])
fcntl.flock(file, fcntl.LOCK_EX)
try:
    fcntl.flock(os.open("twin", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("locked")
os.mkdir("d"); os.chdir("d"); os.rename("../d", "../e")
for number in range(60):
    os.mkdir(str(number) * 100)
print(os.path.basename(os.getcwd()), len(os.listdir()))
END"""


def test_files_behave_as_on_the_host(sandbox, tmp_path):
    inside, control = (write(tmp_path / name / "f", "").parent for name in ("inside", "control"))
    assert out(sandbox(inside), FILE_WORK) == unsandboxed(FILE_WORK, control).stdout
    assert (inside / "twin").read_bytes() == (control / "twin").read_bytes()


def test_what_the_host_changes_shows_at_once(sandbox, tmp_path):
    box, file = sandbox(tmp_path), write(tmp_path / "f", "one")
    look = "echo * $(<f)"
    assert out(box, look) == "f one\n"
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    os.utime(write(file, "two"), ns=times)
    assert out(box, look) == "f two\n"
    write(tmp_path / "new", "three").replace(file)
    (tmp_path / "g").mkdir()
    assert out(box, f"{look}; : > g/h") == "f g three\n"
    (tmp_path / "g").rename(tmp_path / "moved")
    (tmp_path / "g").symlink_to("moved")
    assert out(box, "[ -L g ] && echo g/*") == "g/h\n"


def test_a_folder_of_a_lower_layer_can_be_renamed_in_a_vm(tmp_path):
    write(tmp_path / "src/deep/f", "x")
    with Sandbox(tmp_path, Policy(backend="microvm"), review=True) as box:
        renames = "perl -e 'rename qw(src lib) or die $!'"  # `mv` would copy instead
        assert out(box, f"cd src/deep; (cd ../..; {renames}); echo $(<f) ../../*") == "x ../../lib\n"
    assert os.listdir(tmp_path) == ["src"]


def test_an_image_without_python_runs_in_a_vm(sandbox, busybox_image):
    box = sandbox(image=busybox_image)
    assert out(box, "which python3 bash; echo x > /new; cat /new; id -u") == "x\n0\n"
    if box._handle.runtime.context.instance.has_users:
        script = "touch /tmp/f; stat -c %U /tmp/f; echo y > /new || echo refused"
        assert out(box, script, user="app") == "app\nrefused\n"


def test_a_full_machine_runs_the_same_init(sandbox):
    script = "ls /proc/bus/pci/00 2>/dev/null | wc -l"
    assert int(out(sandbox(backend="microvm:pc"), script)) > 0
    assert not RUNS_ALL or int(out(sandbox(), script)) == 0


def test_a_device_is_refused_by_name():
    with pytest.raises(PolicyError, match="microvm back end cannot enforce devices"):
        Sandbox(policy=Policy(backend="microvm", devices=["/dev/null"]))


@pytest.mark.skipif(os.geteuid() != 0, reason="only user 0 owns the kernel's files")
def test_a_hypervisor_that_stays_user_0_cannot_change_the_kernels_settings(sandbox, monkeypatch):
    monkeypatch.setattr("kidglove.backends.native.can_shift_root", lambda: False)
    mark = os.urandom(8).hex()
    assert sandbox().run(["touch", f"/tmp/{mark}"]).exit_code == 0
    ours = [pid for pid in processes_with("qemu-system") if os.path.exists(f"/proc/{pid}/root/view/tmp/{mark}")]
    assert ours
    assert all(os.statvfs(f"/proc/{pid}/root/proc/sys").f_flag & os.ST_RDONLY for pid in ours)
