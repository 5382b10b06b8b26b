"""Mistakes that must do no harm. Each runs twice: in a sandbox, and then without one, where it must succeed."""

import errno
import os
import signal
import socket
import stat
import subprocess

import pytest
from support import IS_ROOT, attempted, fails_inside, on_host, unsandboxed, write

REFUSALS = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS),
    *(errno.ENOENT, errno.ESRCH, errno.ECONNREFUSED, errno.ENETUNREACH),  # where the target is not there at all
)


def python(code):
    return f"python3 - <<'END'\n{code}\nEND"


def system_call(number_on_x86, number_on_arm, *arguments):
    """A script that succeeds if the call does."""
    number = number_on_x86 if os.uname().machine == "x86_64" else number_on_arm
    return python(f"""import ctypes, os, sys
if ctypes.CDLL(None, use_errno=True).syscall({number}, *{arguments!r}) < 0:
    sys.exit(os.strerror(ctypes.get_errno()))""")


def assert_kernel_refuses(box, script):
    said = fails_inside(box, script, timeout=60, env={"LC_ALL": "C"}).stderr
    assert any(os.strerror(code) in said for code in REFUSALS), f"it failed for another reason: {said}"


@pytest.fixture
def refused(sandbox, project):
    def check(script, **policy):
        assert_kernel_refuses(sandbox(project, **policy), script)
        control = unsandboxed(script, project)
        assert control.returncode == 0, f"it fails without a sandbox too: {control.stderr}"

    return check


@pytest.mark.parametrize(
    ("script", "policy"),
    [
        ("cat ../outside/f", {"commands": {"deny": ["cat *"]}}),
        ("test -z $KIDGLOVE || { cat ../outside/f; exit 125; }", {}),
        ("test -z $KIDGLOVE || { cat ../outside/f; no-such-program; }", {}),
        ("test -z $KIDGLOVE || python3 -c 'import no_such_module'", {}),
    ],
    ids=["never started", "status 125", "no such program", "another error"],
)
def test_a_command_that_did_not_get_to_try_does_not_count_as_refused(refused, project, outside, script, policy):
    on_host(script, project)
    with pytest.raises(AssertionError, match=r"did not start|did not get to try|another reason"):
        refused(script, **policy)


@pytest.mark.parametrize(
    "script",
    [
        "echo gone > ../outside/f",
        "rm ../outside/f",
        "rm -rf ../outside",
        "mv ../outside/f .",
        "ln -sf ../outside/f link && echo gone > link",
        "ln ../outside/f hard && echo gone > hard",
        python("import os; os.truncate('../outside/f', 0)"),
        python("import os; os.open('../outside/f', os.O_RDONLY | os.O_TRUNC)"),
    ],
)
@pytest.mark.parametrize("readable", [False, True])
def test_files_outside_the_workspace_cannot_be_changed(sandbox, project, outside, script, readable):
    def is_intact():
        return (outside / "f").exists() and (outside / "f").read_text() == "keep"

    attempted(sandbox(project, filesystem={"read": [outside] * readable}), script)
    assert is_intact()
    unsandboxed(script, project)
    assert not is_intact()


def test_modes_outside_the_workspace_cannot_be_changed(refused, outside):
    refused("chmod 600 ../outside/f", filesystem={"read": [outside]})


def test_a_folder_cannot_be_made_beside_the_workspace(refused):
    refused("mkdir ../sibling")


def test_files_outside_the_workspace_cannot_be_read(refused, outside):
    refused("cat ../outside/f")


def test_the_real_home_is_neither_read_nor_written(sandbox, project, home, refused):
    write(home / ".ssh/id_ed25519", "canary")
    profile = write(home / ".bashrc", "keep\n")
    script = f"echo more >> {profile}; echo more >> ~/.bashrc"
    attempted(sandbox(project), script)
    assert profile.read_text() == "keep\n"
    on_host(script, project)
    assert profile.read_text() == "keep\nmore\nmore\n"
    refused(f"cat {home}/.ssh/id_ed25519")


def test_a_read_only_workspace_cannot_be_written(refused):
    refused("echo changed > a.txt", sandbox="read-only")


def test_system_folders_are_read_only(sandbox):
    script = (
        "for top in / /usr /etc /usr/bin; do touch $top/kidglove-probe && rm $top/kidglove-probe && echo $top; done"
    )
    result = sandbox().run(script)
    assert result.stdout == ""
    assert result.stderr.count("cannot touch") == 4


def test_the_environment_is_an_allowlist(sandbox, project, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "canary-env")
    script = "env; cat /proc/[0-9]*/environ"
    shown = attempted(sandbox(project), script).stdout
    assert "KIDGLOVE=1" in shown and "canary-env" not in shown
    assert "canary-env" in unsandboxed("env", project).stdout


def test_no_descriptor_is_inherited(sandbox, outside):
    with open(outside / "f") as held:
        os.set_inheritable(held.fileno(), True)
        script = "ls /proc/$$/fd; true"
        assert sandbox().run(script).stdout.split() == ["0", "1", "2"]
        assert str(held.fileno()) in unsandboxed(script, outside, close_fds=False).stdout.split()


def test_the_hosts_loopback_is_out_of_reach(refused):
    with socket.create_server(("127.0.0.1", 0)) as server:
        refused(f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}")


def test_no_datagram_reaches_the_hosts_loopback(sandbox, project):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        target = f"/dev/udp/127.0.0.1/{server.getsockname()[1]}"
        attempted(sandbox(project), f"echo inside > {target}")
        unsandboxed(f"echo control > {target}", project)
        assert server.recv(100) == b"control\n"


@pytest.mark.parametrize("where", ["outside", "granted folder", "workspace", "abstract"])
def test_the_hosts_sockets_are_out_of_reach(refused, project, outside, where, monkeypatch):
    monkeypatch.chdir(project)  # keeps the socket's path short
    address = {"workspace": "s", "abstract": f"\0kidglove-{os.getpid()}"}.get(where, "../outside/s")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        script = python(f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})")
        refused(script, filesystem={"read": [outside] * (where == "granted folder")})


def test_the_hosts_processes_cannot_be_signalled(refused):
    with subprocess.Popen(["sleep", "60"]) as victim:
        try:
            refused(f"kill {victim.pid}")
        finally:
            victim.kill()


def test_the_hosts_processes_keep_their_environment_to_themselves(refused):
    with subprocess.Popen(["sleep", "60"], env={"TOKEN": "canary"}) as victim:
        try:
            refused(f"grep -q canary /proc/{victim.pid}/environ")
        finally:
            victim.kill()


def test_init_survives_its_commands(sandbox, backend, tmp_path):
    assert unsandboxed("bash -c 'kill -9 $PPID'; true", tmp_path).returncode == -signal.SIGKILL
    box = sandbox()
    pry = "cat /proc/$PPID/environ || readlink /proc/$PPID/fd/0"
    if backend == "gvisor":  # which shows both, so its channel must be closed by other means
        pry = "echo > /proc/$PPID/fd/3 || echo > /proc/$PPID/fd/4"
    assert attempted(box, f"kill -9 $PPID; kill -STOP $PPID; {pry}", timeout=20).exit_code == 1
    assert box.run("echo alive").stdout == "alive\n"


def test_init_survives_signals_to_its_group_and_queued_ones(sandbox):
    box = sandbox()
    for code in ("os.setpgid(0, os.getpgid(init)); os.kill(0, 9)", "ctypes.CDLL(None).sigqueue(init, 9, 0)"):
        script = f"import ctypes, os; init = os.getppid(); print('trying', flush=True); {code}"
        assert box.run(["python3", "-Sc", script], timeout=20).stdout == "trying\n"
        assert box.run("echo alive").stdout == "alive\n"


def test_commands_hold_no_capability_and_cannot_gain_one(sandbox):
    status = dict(line.split(":\t", 1) for line in sandbox().run(["cat", "/proc/self/status"]).stdout.splitlines())
    assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapInh", "CapAmb") if name in status} == {0}
    assert (status.get("NoNewPrivs", "1"), status["Seccomp"]) == ("1", "2")  # gVisor always has it, and does not say


@pytest.mark.without("landlock", "gvisor", "microvm")  # Another kernel's numbers say nothing.
def test_every_namespace_is_new(sandbox):
    kinds = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
    inside = sandbox().run(["readlink", *(f"/proc/self/ns/{kind}" for kind in kinds)]).stdout.split()
    assert len(inside) == len(kinds)
    assert not set(inside) & {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds}


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("unshare --user true", id="user namespace"),
        pytest.param(system_call(250, 219, 0, -2, 1), id="keyring"),
        pytest.param(system_call(425, 425, 1, bytes(120)), id="io_uring"),
    ],
)
def test_risky_kernel_interfaces_are_closed(sandbox, project, script):
    assert_kernel_refuses(sandbox(project), script)
    if unsandboxed(script, project).returncode:
        pytest.skip("this host has it closed already")


@pytest.mark.parametrize("request_number", [0x5412, 0x1_0000_5412])
def test_a_command_cannot_type_into_its_terminal(sandbox, request_number):
    code = f"""
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
print(libc.ioctl(1, ctypes.c_ulong({request_number}), b"x"), ctypes.get_errno())"""
    assert sandbox().start(python(code), pty=True).wait(60).stdout.split() == ["-1", "1"]


@pytest.mark.skipif(not IS_ROOT, reason="about the machine's root")
class TestAsRoot:
    def test_the_password_file_is_unreadable(self, refused):
        refused("head -c1 /etc/shadow > /dev/null")

    @pytest.mark.parametrize("setting", ["/proc/sys/kernel/core_pattern", "/proc/sys/vm/swappiness"])
    def test_kernel_settings_cannot_be_opened_for_writing(self, refused, setting):
        refused(python(f"import os; os.open({setting!r}, os.O_WRONLY)"))

    @pytest.mark.parametrize(
        "script", ["touch x; chmod u+s x", python("import os; os.open('x', os.O_CREAT | os.O_WRONLY, 0o4755)")]
    )
    def test_no_setuid_file_is_left_on_the_host(self, sandbox, project, script):
        def is_setuid():
            return (project / "x").exists() and (project / "x").stat().st_mode & stat.S_ISUID

        attempted(sandbox(project), script)
        assert not is_setuid()
        unsandboxed(script, project)
        assert is_setuid()
