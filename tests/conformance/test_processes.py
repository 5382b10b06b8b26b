"""Starting, feeding, signalling and ending commands."""

import hashlib
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, processes_in, processes_with, unsandboxed

from kidglove import Pty, SandboxError


@pytest.fixture
def nap():
    """A bounded sleep whose argument is unique on the host."""
    return f"30.{uuid.uuid4().int % 10**12}"


def sleepers(nap, box=None):
    return processes_in(box, f"sleep\0{nap}") if box else processes_with(f"sleep\0{nap}")


def read_until(output, *texts):
    """Until these have come, in this order."""
    seen = b""
    for text in texts:
        while text.encode() not in seen:
            piece = next(output, None)
            assert piece, f"the output ended with {seen!r}, and without {text!r}"
            seen += piece[1]
        seen = seen.partition(text.encode())[2]


def run_into_timeout(box, script, ready):
    """The script prints `ready` once all that the timeout is to end has started. A busy machine gets more time."""
    for timeout in (0.5, 3, 20):
        result = box.run(script, timeout=timeout)
        assert (result.exit_code, result.limit) == (124, "timeout"), result
        if result.stdout:
            break
    assert result.stdout == ready


def test_exit_statuses_are_the_commands_own(sandbox):
    box = sandbox()
    box.run("echo 'exit 7' > bare; echo '#!/nowhere' > orphan; chmod +x bare orphan; touch plain")
    for command, status in [
        ("true", 0),
        *((f"exit {own}", own) for own in (3, 124, 125, 255)),
        ("kill -TERM $$", 143),
        ("kill -KILL $$", 137),
        (["./bare"], 7),
        (["./plain"], 126),
        (["/usr"], 126),
        (["./orphan"], 127),
        (["no-such-program"], 127),
    ]:
        result = box.run(command, timeout=60)
        assert (result.exit_code, result.limit, result.denials) == (status, None, []), command


def test_setsid_gives_its_commands_status(sandbox):
    """In a group's leader, setsid would fork and end at once, with 0."""
    box = sandbox()
    for command in ("setsid sh -c 'echo ran; exit 3'", ["setsid", "sh", "-c", "echo ran; exit 3"]):
        for result in (box.run(command), box.start(command).wait()):
            assert (result.exit_code, result.stdout) == (3, "ran\n"), command


def test_a_command_without_a_terminal_leads_neither_a_session_nor_a_group(sandbox):
    box = sandbox()
    code = "import os; print(os.getpid() in (os.getsid(0), os.getpgrp())); os.setsid()"
    for command in (f"python3 -Sc '{code}'", ["python3", "-Sc", code]):
        result = box.run(command)
        assert (result.exit_code, result.stdout) == (0, "False\n"), result.stderr


def test_killing_its_own_group_reaches_no_other_command(sandbox, tmp_path):
    control = unsandboxed("sleep 30 & sh -c 'kill 0'; wait", tmp_path, start_new_session=True)
    assert control.returncode == -signal.SIGTERM
    box = sandbox()
    other = box.start("echo up; read line; echo $line")
    read_until(other.output(), "up\n")
    for command in ("kill 0; sleep 30", ["sh", "-c", "kill 0; sleep 30"]):
        assert box.run(command).exit_code == 128 + signal.SIGTERM
    other.write("alive\n")
    result = other.wait()
    assert (result.exit_code, result.stdout) == (0, "alive\n")


def test_a_timeout_ends_a_command_that_took_a_session_of_its_own(sandbox, nap):
    box = sandbox()
    script = f"setsid sh -c 'echo detached; exec sleep {nap}' & exec sleep {nap}"
    run_into_timeout(box, ["setsid", "sh", "-c", script], "detached\n")
    assert not sleepers(nap, box)


def test_a_timeout_ends_an_unmarked_orphan_in_a_group_that_the_command_made(sandbox, nap):
    box = sandbox()
    orphan = f"(sleep {nap} &); echo orphaned; sleep {nap}"
    run_into_timeout(box, f"ulimit -Sx hard -Sl hard; exec timeout 60 sh -c '{orphan}'", "orphaned\n")
    assert not sleepers(nap, box)


def test_a_signal_reaches_a_command_that_took_a_session_of_its_own(sandbox):
    process = sandbox().start(["setsid", "sh", "-c", "trap 'exit 9' USR1; echo up; while :; do sleep 0.01; done"])
    read_until(process.output(), "up\n")
    process.send_signal(signal.SIGUSR1)
    assert process.wait(20).exit_code == 9


def test_a_script_may_be_longer_than_one_argument(sandbox):
    text = "é$x'\" \\\n" * 40_000
    result = sandbox().run(f"cat <<'END'\n{text}END\necho $0 $#")
    assert (result.stderr, result.stdout == f"{text}bash 0\n") == ("", True)


def test_input_arrives_intact_and_need_not_be_read(sandbox):
    box, data = sandbox(), os.urandom(1 << 20) * 50
    assert box.run(["cat"], stdin=data[:3_000_000]).stdout_bytes == data[:3_000_000]
    assert box.run(["md5sum"], stdin=data).stdout.split()[0] == hashlib.md5(data).hexdigest()
    assert box.run("head -c1 >/dev/null; echo done", stdin=data).stdout == "done\n"
    assert box.run(["cat"]).exit_code == box.run(["cat"], stdin=b"").exit_code == 0


def test_the_standard_streams_can_be_opened_by_name(sandbox):
    result = sandbox().run("cat /dev/stdin > /dev/stdout; cat <(echo b) > /dev/stderr", stdin="a")
    assert (result.stdout, result.stderr) == ("a", "b\n")


def test_a_slow_reader_holds_back_only_its_own_command(sandbox):
    box = sandbox(limits={"output": "1K"})
    process = box.start("head -c 30M /dev/zero; touch finished")
    output = process.output()
    size = len(next(output)[1])
    assert box.run("sleep 0.1; ls").stdout == ""
    assert size + sum(len(data) for _, data in output) == 30 << 20
    assert process.wait().limit is None


def test_a_background_process_outlives_its_command_but_not_the_sandbox(sandbox, nap):
    box = sandbox()
    started = box.run(f"(until [ -e go ]; do sleep 0.01; done; echo late; exec sleep {nap}) & echo early")
    assert (started.exit_code, started.stdout) == (0, "early\n")
    box.run("touch go")
    eventually(lambda: sleepers(nap, box))
    box.close()
    assert not sleepers(nap)


def test_a_double_fork_escapes_an_ordinary_timeout(tmp_path, nap):
    unsandboxed(f"timeout 0.3 bash -c '(setsid sleep {nap} &); sleep 5' >/dev/null 2>&1", tmp_path)
    os.kill(*eventually(lambda: sleepers(nap)), signal.SIGKILL)


def test_a_timeout_kills_the_whole_tree_and_no_other(sandbox, nap):
    box = sandbox()
    box.run(f"(setsid sleep 1{nap} &)")
    daemon = f"setsid env -i /bin/sh -c 'echo so far; exec sleep {nap}'"
    run_into_timeout(box, f"trap '' TERM; ({daemon} &); sleep {nap}", "so far\n")
    assert not sleepers(nap, box)
    assert sleepers(f"1{nap}", box)


def test_a_timeout_frees_the_commands_ports(sandbox):
    box = sandbox()
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 8000)); print('up', flush=True)"
    run_into_timeout(box, f'(setsid python3 -Sc "{listen}; time.sleep(30)" &); sleep 30', "up\n")
    assert box.run(["python3", "-Sc", listen]).stdout == "up\n"


def test_kill_reaches_a_daemon_whose_command_has_ended(sandbox, nap):
    box = sandbox()
    with box.start(f"setsid sleep {nap} >/dev/null 2>&1 </dev/null &") as process:
        process.wait()
        eventually(lambda: sleepers(nap, box))
    assert not sleepers(nap, box)


def test_a_started_command_takes_input_and_signals(sandbox):
    process = sandbox().start("trap 'exit 9' USR1; read line; echo got $line; while :; do sleep 0.01; done")
    process.write("this\n")
    read_until(process.output(), "got this")
    assert process.poll() is None
    process.send_signal(signal.SIGUSR1)
    assert process.wait(20).exit_code == 9
    with pytest.raises(BrokenPipeError):
        process.write("more")


def test_a_write_that_the_command_never_takes_is_a_broken_pipe(sandbox):
    with pytest.raises(BrokenPipeError):
        sandbox().start("head -c1").write(bytes(20 << 20))


@pytest.mark.without("gvisor")  # Debian 12's has no job control.
def test_a_terminal_has_resizing_interrupts_and_job_control(sandbox):
    shell = sandbox().start(["bash", "--norc", "-i"], pty=Pty(30, 100), env={"PS1": "ready>"}, timeout=30)
    output = shell.output()

    def type_in(keys, *expected):
        shell.write(keys)
        read_until(output, *expected)

    # Before each prompt readline reads the size and writes it back, which would undo a resize in between.
    type_in("stty size\n", "30 100", "ready>")
    shell.resize(40, 120)
    type_in("stty size </dev/tty\n", "40 120", "ready>")
    type_in("sh -c 'echo $((6*7)); exec sed s/ping/pong/'\n", "42")
    type_in("\x1a", "Stopped", "ready>")
    type_in("fg\n", "s/ping")
    type_in("ping\n", "pong\r")
    type_in("\x03", "ready>")
    shell.write("exit\n")
    assert shell.wait().exit_code == 130


@pytest.mark.without("gvisor")
@pytest.mark.parametrize("typed", ["a line\n", "half a line"])
def test_closing_a_terminals_input_ends_it(sandbox, typed):
    process = sandbox().start(["cat"], pty=True)
    process.write(typed)
    process.close_stdin()
    assert process.wait(5).exit_code == 0


def test_threads_share_a_sandbox_without_mixing_their_output(sandbox):
    box = sandbox()
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda n: box.run(f"cat; exit {n}", stdin=f"{n}," * 5000), range(64))
        assert [(r.exit_code, r.stdout) for r in results] == [(n, f"{n}," * 5000) for n in range(64)]


def test_closing_interrupts_a_run(sandbox, nap):
    box = sandbox()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, ["sleep", nap])
        eventually(lambda: sleepers(nap, box))
        box.close()
        with pytest.raises(SandboxError, match="closed"):
            running.result(20)
    with pytest.raises(SandboxError, match="closed"):
        box.run("true")
