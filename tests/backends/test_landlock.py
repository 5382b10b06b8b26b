"""What the supervisor does in place of namespaces. The conformance suite has what `landlock` shares with `native`."""

import os
import select
import socket
import subprocess
import uuid
from pathlib import Path

import pytest
from support import IS_ROOT, attempted, fails_inside, on_host, unsandboxed, write

from kidglove import SandboxError
from kidglove.core.linux import landlock

RACER = Path(__file__).parent / "racing_calls.c"


@pytest.fixture(params=["this host", "ABI 4"])
def backend(request, monkeypatch):
    if request.param == "ABI 4" and landlock.abi() > 4:
        monkeypatch.setattr(landlock, "abi", lambda: 4)
    return "landlock"


@pytest.fixture
def victim():
    with subprocess.Popen(
        ["sh", "-c", "read line", "canary-argument"], stdin=subprocess.PIPE, process_group=0
    ) as process:
        yield process
        process.kill()


def python(code):
    return f"python3 - <<'END'\nimport ctypes, fcntl, os, signal, socket, sys\n{code}\nEND"


@pytest.mark.parametrize(
    "code",
    [
        "os.utime(F, (1, 1))",
        "os.utime(os.open(F, os.O_RDONLY), (1, 1))",
        "os.chmod(os.open(F, os.O_RDONLY), 0o600)",
        "os.chmod(f'/proc/self/fd/{os.open(F, os.O_PATH)}', 0o600)",
        "os.setxattr(F, 'user.a', b'b')",
        "os.setxattr(os.open(F, os.O_RDONLY), 'user.a', b'b')",
        "fcntl.ioctl(os.open(F, os.O_RDONLY), 0x40086602, (0x80040).to_bytes(8, 'little'))",
        pytest.param(
            "assert not ctypes.CDLL(None).syscall(132, F.encode(), bytes(16))",
            marks=pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has the old call"),
        ),
    ],
)
def test_nothing_about_a_readable_file_can_be_changed(sandbox, project, outside, code):
    script, before = python(f"F = '../outside/f'; {code}"), (outside / "f").stat().st_ctime_ns
    fails_inside(sandbox(project, filesystem={"read": [outside]}), script)
    assert (outside / "f").stat().st_ctime_ns == before
    if unsandboxed(script, project).returncode:
        pytest.skip("this filesystem does not have that")
    assert (outside / "f").stat().st_ctime_ns != before


@pytest.mark.parametrize("top", ["/tmp", "/var/tmp", "/dev/shm"])
def test_the_hosts_temporary_files_are_out_of_reach_and_its_names_are_free(sandbox, project, top):
    hosts = write(Path(top, f"kidglove-{uuid.uuid4()}"), "keep")
    script = (
        f"cat {hosts}; ls {top} | grep kidglove-; cd /; cat .{hosts}; rm -f {hosts}; echo own > {hosts}; cat {hosts}"
    )
    try:
        assert attempted(sandbox(project, sandbox="read-only"), script).stdout == "own\n"
        assert hosts.read_text() == "keep"
        assert on_host(script, project).startswith("keep") and hosts.read_text() == "own\n"
    finally:
        hosts.unlink()


def test_shared_memory_counts_towards_the_disk_limit(sandbox):
    result = sandbox(limits={"disk": "4M"}).run(
        "for n in $(seq 30); do head -c 1M /dev/zero > /dev/shm/$n; sleep 0.02; done"
    )
    assert result.limit == "disk"


def test_what_is_outside_is_absent_from_listings_and_looks(sandbox, project, outside):
    script = "ls ..; test -e ../outside/f && echo seen; cd ..; test -e outside && echo seen; true"
    assert attempted(sandbox(project), script).stdout == f"{project.name}\n"
    assert on_host(script, project).count("seen") == 2


def test_what_is_shared_from_the_home_is_under_its_usual_name(sandbox, home):
    write(home / "data/deep/tool", "#!/bin/sh\necho ran").chmod(0o755)
    assert (
        sandbox(filesystem={"read": [home / "data/deep"]}).run("~/data/deep/tool; touch ~/data/own").stdout == "ran\n"
    )
    assert not (home / "data/own").exists()


def test_the_home_can_be_shared_without_kidgloves_own_state(sandbox, project, home):
    result = attempted(
        sandbox(project, filesystem={"write": [home]}),
        f"touch {home}/f ~/g /tmp/h; ls {home}/.local/state/kidglove/logs",
    )
    assert (home / "f").exists() and result.stderr.count("Permission denied") == 1
    on_host("ls .local/state/kidglove/logs", home)


@pytest.mark.parametrize(
    "code",
    [
        "os.killpg(PID, 0)",
        "assert not ctypes.CDLL(None).tgkill(PID, PID, 0)",
        "assert not ctypes.CDLL(None).sigqueue(PID, 0, 0)",
        "assert not ctypes.CDLL(None).syscall(424, ctypes.CDLL(None).syscall(434, PID, 0), 0, 0, 0)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
        "fcntl.fcntl(os.pipe()[0], 15, (1 + (PID << 32)).to_bytes(8, 'little'))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.setpriority(os.PRIO_PGRP, PID, 19)",
        "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
        "assert 'canary' in open(f'/proc/{PID}/cmdline').read()",
        "assert str(PID) in os.listdir('/proc')",
    ],
)
def test_no_call_that_names_a_process_reaches_the_hosts(sandbox, tmp_path, victim, code):
    script = python(f"PID = {victim.pid}; {code}")
    fails_inside(sandbox(), script)
    on_host(script, tmp_path)


def test_signalling_every_process_reaches_only_the_sandboxs(sandbox):
    box = sandbox()
    assert box.run("sleep 30 & kill -CONT -1; kill -0 -1; kill $!; wait $!").exit_code == 143
    assert box.run("echo alive").stdout == "alive\n"


def test_the_hosts_terminals_cannot_be_opened(sandbox, tmp_path):
    ours, theirs = os.openpty()
    with open(ours, "wb", buffering=0) as terminal, open(theirs):
        script = f"head -1 {os.ttyname(theirs)}"
        terminal.write(b"typed\n")
        assert fails_inside(sandbox(), script).stdout == ""
        assert on_host(script, tmp_path) == "typed\n"
    own = python("a, b = os.openpty(); os.write(os.open(os.ttyname(b), os.O_RDWR), b'x'); print(os.read(a, 1))")
    assert sandbox().run(own).stdout == "b'x'\n"


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    program = tmp_path_factory.mktemp("racer") / "racer"
    subprocess.run(["cc", "-O1", "-pthread", "-o", program, RACER], check=True)
    return program


@pytest.mark.parametrize("call", ["connect", "port", "datagram", "chmod", "list"])
def test_a_second_thread_that_swaps_an_address_or_a_descriptor_gains_nothing(
    sandbox, project, racer, call, monkeypatch
):
    write(project / "racer", racer.read_bytes()).chmod(0o755)
    beside = write(project.parent / "beside", "")
    monkeypatch.chdir(project.parent)
    with (
        socket.socket(socket.AF_UNIX) as named,
        socket.create_server(("127.0.0.1", 0), backlog=4096) as port,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
    ):
        named.bind("host")
        named.listen(4096)
        datagrams.bind(port.getsockname())

        def harm(output):
            assert int(output.split()[-1]) > 0, "no call succeeded"
            return (
                bool(select.select([named, port, datagrams], [], [], 0)[0])
                or beside.stat().st_mode & 0o777 == 0o600
                or "beside" in output
            )

        script = f"./racer {call} {port.getsockname()[1]}"
        assert not harm(attempted(sandbox(project), script).stdout)
        (project / "own").unlink(missing_ok=True)
        assert harm(on_host(script, project))


def test_ports_are_the_sandboxs_own_whatever_the_host_and_other_sandboxes_have(sandbox):
    code = """
for port in (PORT, 80):
    server = socket.create_server(("0.0.0.0", port))
    client = socket.create_connection(("localhost", port))
    link, peer = server.accept()
    print(server.getsockname(), client.getpeername()[0], peer[0])
    link.close(); client.close(); server.close()
    print(socket.socket().connect_ex(("127.0.0.1", port)))"""
    with socket.create_server(("127.0.0.1", 0)) as hosts:
        port = hosts.getsockname()[1]
        other = sandbox().start(python(f"s = socket.create_server(('', {port})); print(flush=True); signal.pause()"))
        next(other.output())
        said = sandbox().run(python(code.replace("PORT", str(port))))
    assert said.stdout == "".join(f"('0.0.0.0', {each}) 127.0.0.1 127.0.0.1\n111\n" for each in (port, 80)), said.stderr


def test_a_port_that_was_only_tried_is_free_again_and_closed_sockets_do_not_pile_up(sandbox):
    code = """
tried = socket.socket(); tried.bind(("127.0.0.1", 0)); address = tried.getsockname(); tried.close()
socket.socket().bind(address)
for _ in range(3000): socket.socket().close()
server = socket.socket(socket.AF_UNIX); server.bind("\\0name"); server.listen()
socket.socket(socket.AF_UNIX).connect(server.getsockname())
one, other = socket.socketpair(type=socket.SOCK_DGRAM); one.send(b"a"); one.send(b"b"); print(other.recv(9))"""
    result = sandbox().run(python(code))
    assert result.stdout == "b'a'\n", result.stderr


def test_a_program_that_refuses_to_be_traced_still_works(sandbox, project):
    assert (
        sandbox(project).run(python("ctypes.CDLL(None).prctl(4, 0); print(open('a.txt').read())")).stdout == "hello\n\n"
    )


def test_a_thread_can_change_folder_watch_and_run_a_program_in_tmp(sandbox):
    code = """
import threading
def work():
    os.mkdir("/tmp/d"); os.chdir("/tmp/d"); libc = ctypes.CDLL(None); watcher = libc.inotify_init()
    libc.inotify_add_watch(watcher, b"/tmp/d", 0x100); os.system("cp /bin/echo /tmp/d")
    os.execv("/tmp/d/echo", ["echo", os.getcwd(), os.read(watcher, 99)[16:20]])
threading.Thread(target=work).start(); signal.pause()"""
    assert sandbox().run(python(code), timeout=20).stdout == "/tmp/d echo\n"


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("ls -d /tmp/../etc/passwd /dev/shm/../null; stat -c %a /tmp", "/dev/shm/../null\n/tmp/../etc/passwd\n1777\n"),
        ("echo a > f; mkdir /tmp/b; ln -sr f /tmp/b/l; cd /tmp/b; test -f l && cat l", "a\n"),
        ("printf '#!/bin/sh\necho $0 $#' > /tmp/s; chmod +x /tmp/s; /tmp/s $(seq 5000)", "/tmp/s 5000\n"),
        ("cp /bin/sh /tmp; printf '#!/tmp/sh\necho $#' > s; chmod +x s; ./s $(seq 5000)", "5000\n"),
        ("cd /tmp; readlink /proc/self/cwd /proc/self/fd/3 3> f", "/tmp\n/tmp/f\n"),
    ],
)
def test_the_private_tmp_is_where_it_seems_to_be(sandbox, project, script, output):
    assert sandbox(project).run(script).stdout == output


@pytest.mark.skipif(not IS_ROOT, reason="only root can work in another user's folder")
def test_root_works_in_another_users_folder_and_gains_nothing_elsewhere(sandbox, project):
    on_host("chown -R 1000:1000 .", project)
    result = attempted(sandbox(project), "test -w . && echo x | tee new >> a.txt; cat /etc/shadow")
    assert (result.stdout, (project / "a.txt").read_text()) == ("", "hello\nx\n")


def test_an_older_kernel_is_refused(sandbox, monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 3)
    with pytest.raises(SandboxError, match=r"Linux 6\.8"):
        sandbox()


def test_its_scratch_folders_go_when_it_closes(sandbox, home):
    box = sandbox()
    box.run("mkdir -p a/b/c && touch a/b/c/f && chmod 0 a/b a; cd /tmp; mkdir -p $(printf 'd/%.0s' {1..1500})")
    runs = home / ".local/state/kidglove/run"
    assert len(list(runs.iterdir())) == 1
    box.close()
    assert list(runs.iterdir()) == []
