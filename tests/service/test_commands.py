"""Commands, terminals and git, through E2B's SDK."""

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)
from service.serving import said, wait_for_port
from support import eventually, processes_with


def test_output_is_exactly_what_was_printed(box):
    result = box.commands.run("printf hello")
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("hello", "", 0, None)
    assert said(box, "yes é€ | head -n 500000") == "é€\n" * 500000


def test_a_failed_command_raises_with_its_output(box):
    with pytest.raises(CommandExitException) as raised:
        box.commands.run("echo out; echo err >&2; exit 3")
    assert (raised.value.exit_code, raised.value.stdout, raised.value.stderr) == (3, "out\n", "err\n")


def test_variables_and_the_working_folder(sdk):
    box = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    assert said(box, "echo $A $B $HOME $USER $PWD", envs={"B": "own"}) == "sandbox own /home/user user /home/user\n"
    assert said(box, "pwd", cwd="/tmp") == "/tmp\n"
    assert said(box, "echo $0", shell=["/bin/sh", "-c"]) == "/bin/sh\n"
    assert "KIDGLOVE_API_KEY" not in said(box, "env")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        box.commands.run("true", cwd="/nowhere")
    with pytest.raises(InvalidArgumentException, match="NUL"):
        box.commands.run("a\0b")


def test_users(box, has_users):
    assert said(box, "whoami; pwd", user="root") == "root\n/root\n"
    with pytest.raises(AuthenticationException):
        box.commands.run("true", user="stranger")
    writes_etc = said(box, "whoami; touch /etc/new 2>/dev/null; echo $?")
    assert writes_etc == ("user\n1\n" if has_users else "root\n0\n")
    for user in ("user", "root"):  # /etc/profile sets it by the user's id, which only bash can tell without `id`.
        assert said(box, "echo $PATH", user=user) == said(box, "echo $PATH", user=user, shell=["/bin/sh", "-lc"])
    if has_users:
        box.commands.run("useradd -m stranger", user="root")
        assert said(box, "whoami; pwd", user="stranger") == "stranger\n/home/stranger\n"


def test_a_background_command_is_listed_and_killed_with_its_children(box):
    marker = f"77{id(box)}"
    handle = box.commands.run(f"echo $$ > pid; sleep {marker} & wait", background=True, envs={"K": "v"}, cwd="/tmp")
    eventually(lambda: len(processes_with(marker)) == 2)
    assert box.files.read("/tmp/pid") == f"{handle.pid}\n"
    [listed] = box.commands.list()
    assert (listed.pid, listed.cmd, listed.envs, listed.cwd) == (handle.pid, "/bin/bash", {"K": "v"}, "/tmp")
    assert handle.kill() is True
    assert processes_with(marker) == []
    assert box.commands.list() == []
    assert box.commands.kill(handle.pid) is False
    with pytest.raises(CommandExitException, match="137"):
        handle.wait()


def test_sigterm_reaches_a_trap(box, sdk):
    handle = box.commands.run("trap 'echo bye; exit 0' TERM; touch ready; sleep 100 & wait", background=True)
    eventually(lambda: box.files.exists("ready"))
    asked = {"process": {"pid": handle.pid}, "signal": "SIGNAL_SIGTERM"}
    headers = box.connection_config.sandbox_headers
    assert sdk.request("POST", "/process.Process/SendSignal", headers=headers, json=asked).json() == {}
    assert handle.wait().stdout == "bye\n"


def test_input(box):
    assert said(box, "cat") == ""
    handle = box.commands.run("cat", background=True, stdin=True)
    handle.send_stdin("one ")
    box.commands.stream_input(handle.pid, ["two ", b"three"])
    handle.close_stdin()
    assert handle.wait().stdout == "one two three"
    closed = box.commands.run("sleep 100", background=True)
    with pytest.raises(InvalidArgumentException, match="stdin=True"):
        closed.send_stdin("x")


def test_a_command_outlives_its_client_and_is_heard_again(box):
    first = box.commands.run("head -c 80M /dev/zero; touch done; read a; echo got $a", background=True, stdin=True)
    first.disconnect()
    eventually(lambda: box.files.exists("done"))
    second, third = box.commands.connect(first.pid), Sandbox.connect(box.sandbox_id).commands.connect(first.pid)
    box.commands.send_stdin(first.pid, "it\n")
    assert second.wait().stdout.lstrip("\0") == third.wait().stdout.lstrip("\0") == "got it\n"
    with pytest.raises(NotFoundException):
        box.commands.connect(first.pid)


def test_a_listeners_timeout_spares_the_command(box):
    handle = box.commands.run("sleep 100", background=True)
    with pytest.raises(TimeoutException):
        box.commands.connect(handle.pid, timeout=0.2).wait()
    assert [each.pid for each in box.commands.list()] == [handle.pid]


def test_a_timed_out_server_frees_its_port(box):
    listen = "python3 -c 'import socket; socket.create_server((\"\", 8000))'"
    control = box.commands.run("python3 -m http.server & wait", background=True)
    wait_for_port(box, 8000)
    with pytest.raises(CommandExitException, match="already in use"):
        box.commands.run(listen)
    control.kill()
    with pytest.raises(TimeoutException):
        box.commands.run("python3 -m http.server & wait", timeout=0.5)
    assert box.commands.run(listen).exit_code == 0


def test_running_out_of_memory_is_a_clear_result_in_a_living_sandbox(sdk):
    box = Sandbox.create(memory_mb=128)
    box.files.write("kept", "still here")
    with pytest.raises(CommandExitException, match="ran out of memory") as raised:
        box.commands.run("python3 -c 'import time; data = b\"x\" * (400 << 20); time.sleep(30)'")
    assert raised.value.exit_code == 137 and "memory" in raised.value.error
    assert said(box, "cat kept") == "still here"


def test_a_terminal(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80), envs={"WORD": "there"})
    box.pty.send_stdin(terminal.pid, b"touch /tmp/busy; read; stty size; echo hi $WORD $TERM; ")
    box.pty.stream_input(terminal.pid, [b"exit\n"])
    eventually(lambda: box.files.exists("/tmp/busy"))  # Readline can undo a resize while it prepares a prompt.
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    terminal.disconnect()
    again, seen = box.pty.connect(terminal.pid), bytearray()
    box.pty.send_stdin(terminal.pid, b"\n")
    assert again.wait(on_pty=seen.extend).exit_code == 0
    assert b"30 100\r\nhi there xterm-256color\r\n" in seen
    other = box.pty.create(PtySize(rows=24, cols=80))
    assert [box.pty.kill(other.pid), box.pty.kill(other.pid)] == [True, False]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_git_helpers(box):
    git, work = box.git, "/home/user/work"
    git.configure_user("Dev", "dev@example.test")
    git.init("/home/user/remote", bare=True, initial_branch="main")
    git.init(work, initial_branch="main")
    box.files.write(f"{work}/a.txt", "one")
    assert git.status(work).has_untracked
    git.add(work)
    git.commit(work, "first")
    git.remote_add(work, "origin", "/home/user/remote")
    git.push(work, remote="origin", branch="main")
    git.clone("/home/user/remote", "/home/user/copy")
    git.create_branch(work, "side")
    assert git.branches(work).current_branch == "side"
    assert git.get_config("user.name") == "Dev"
    assert box.files.read("copy/a.txt") == "one"
    git.checkout_branch(work, "main")
    git.delete_branch(work, "side")
    assert git.branches(work).branches == ["main"] and git.remote_get(work, "origin") == "/home/user/remote"
    git.pull("/home/user/copy")
