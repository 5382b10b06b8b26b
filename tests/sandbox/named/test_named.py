"""Named sandboxes, through the command line."""

import json
import marshal
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
import termios

import pytest
from sandbox.file_calls import files_work
from support import IS_ROOT, KIDGLOVE, eventually, kidglove, processes_with, require, unsandboxed, write

from kidglove import BashTool, Sandbox, SandboxError
from kidglove.approval.questions import Answer
from kidglove.sandbox.named import directory
from kidglove.sandbox.named.handle import NamedHandle
from kidglove.sandbox.sandbox import sandbox_for

EXEC = shlex.join([*KIDGLOVE, "exec", "dev"])


@pytest.fixture(autouse=True)
def _ended_afterwards(home):
    require("native")
    yield
    for name in directory.names():
        if box := NamedHandle.find(name):
            box.stop()
            box.close()


@pytest.fixture
def cli(project):
    return lambda *arguments, **options: kidglove(*arguments, **{"cwd": project} | options)


@pytest.fixture
def dev(cli):
    """Starts the sandbox `dev` with these flags."""

    def start(*flags):
        done = cli("run", "--name", "dev", *flags, "--", "true")
        assert (done.returncode, done.stderr) == (0, "")

    return start


def begin(script, project, **options):
    """A client whose command has printed its first line."""
    client = subprocess.Popen([*KIDGLOVE, "exec", "dev", "-c", script], cwd=project, stdout=subprocess.PIPE, **options)
    assert client.stdout.readline()
    return client


def listed(cli):
    return json.loads(cli("ps", "--json").stdout)


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (125, "")
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_sandbox_outlives_its_command_until_it_is_killed(cli, project, outside):
    marker = f"{os.getpid()}.5551"
    assert cli("run", "--name", "dev", "-c", f"echo kept >/tmp/f; sleep {marker} >/dev/null 2>&1 &").returncode == 0
    done = cli("exec", "dev", "-c", f"cat /tmp/f; pwd; cat {outside}/f", cwd=outside)
    assert (done.returncode, done.stdout) == (1, f"kept\n{project}\n")
    assert "kidglove: denied reading" in done.stderr
    assert processes_with(marker)
    [entry] = listed(cli)
    assert (entry["name"], entry["workspace"], entry["commands"]) == ("dev", str(project), 0)
    assert 1700 < entry["expires_in"] <= 1800
    assert cli("ps").stdout.splitlines()[1].split()[:3] == ["dev", "workspace-write", "0"]

    assert_refused(cli("kill", "absent", "dev"), "no sandbox named absent")
    assert not processes_with(marker) and os.listdir(directory.folder()) == []
    assert_refused(cli("exec", "dev", "--", "true"), "no sandbox named dev")


def test_streams_statuses_and_limits_are_as_in_a_plain_run(dev, cli, project):
    dev()
    done = cli("exec", "dev", "-c", "rev; echo err >&2; exit 7", input="abc\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "cba\n", "err\n")
    assert cli("exec", "dev", "--", "absent", "-c", "--json").returncode == 127
    result = json.loads(cli("exec", "--json", "dev", "-c", "echo out; touch .git/x").stdout)
    assert (result["exit_code"], result["stdout"], result["denials"][0]["fix"]) == (1, "out\n", "--git commit")
    done = cli("run", "--name", "hasty", "--timeout", "100ms", "--", "sleep", "9")
    assert done.returncode == 124 and "timed out after" in done.stderr
    script = f"head -c 5M /dev/zero | {EXEC} -- cat | wc -c; {EXEC} -- yes | head -1; echo ${{PIPESTATUS[0]}}"
    assert unsandboxed(script, project, input="").stdout.split() == [str(5 << 20), "y", "141"]
    assert "cannot write the command's stdout" in unsandboxed(f"{EXEC} -- yes >/dev/full", project, input="").stderr


def test_a_terminal_is_passed_on(dev, project):
    dev()
    ours, theirs = pty.openpty()
    argv = [*KIDGLOVE, "exec", "dev", "-c", "test -t 0 && stty size; read line; echo got-$line"]
    with subprocess.Popen(argv, cwd=project, stdin=theirs, stdout=theirs, stderr=theirs) as client:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            assert terminal.readline().rstrip() == b"24 80"
            eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)  # the client has gone raw
            terminal.write(b"hi\r")
            assert [terminal.readline(), terminal.readline()] == [b"hi\r\n", b"got-hi\r\n"]
            assert client.wait() == 0


def test_commands_run_at_once_and_each_follows_its_own_client(dev, cli, project):
    dev()
    marker = f"{os.getpid()}.5552"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        begin(f"sleep {marker} & echo ready; cat; touch took-half-its-input", project, **pipes) as killed,
        begin("trap 'exit 9' TERM; echo ready; sleep 99 & wait", project, **pipes) as signalled,
        begin("echo ready; sleep 99", project, **pipes) as last,
    ):
        assert listed(cli)[0]["commands"] == 3
        killed.kill()
        eventually(lambda: not processes_with(marker))
        assert not (project / "took-half-its-input").exists()
        signalled.terminate()
        assert signalled.wait() == 9 and last.poll() is None
        assert cli("kill", "dev").returncode == 0
        assert last.wait() in (125, 137)


def test_simultaneous_first_runs_make_one_sandbox(cli, project):
    argv = [*KIDGLOVE, "run", "--name", "dev", "-c", "echo >>/tmp/count"]
    clients = [subprocess.Popen(argv, cwd=project, stdin=subprocess.DEVNULL) for _ in range(4)]
    assert [client.wait() for client in clients] == [0] * 4
    assert cli("exec", "dev", "-c", "wc -l </tmp/count").stdout == "4\n"


def test_a_name_is_never_reused_with_another_workspace_or_policy(dev, cli, project, outside, monkeypatch):
    monkeypatch.setenv("PASSED", "one")
    same = ("--env", "SET=one", "--env", "PASSED")
    dev(*same)
    dev(*same, "--sandbox", "workspace-write")

    def run(*flags):
        return cli("run", "--name", "dev", *flags, "--", "touch", "ran")

    assert_refused(run(*same, "--sandbox", "read-only"), "another policy")
    assert_refused(run("--env", "SET=two", "--env", "PASSED"), "another policy")
    assert_refused(run(*same, "-C", outside), f"the workspace {project}")
    monkeypatch.setenv("PASSED", "two")
    assert_refused(run(*same), "kidglove kill dev")
    assert not (project / "ran").exists() and not (outside / "ran").exists()


def test_an_idle_sandbox_expires_but_not_under_a_command(cli):
    done = cli("run", "--name", "dev", "--idle", "200ms", "-c", "sleep 0.6; echo finished")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    eventually(lambda: not directory.names())


def test_a_killed_daemon_takes_its_sandbox_along_and_leaves_the_name_free(dev, cli):
    marker = f"{os.getpid()}.5553"
    cli("run", "--name", "dev", "-c", f"sleep {marker} >/dev/null 2>&1 &")
    os.kill(listed(cli)[0]["pid"], signal.SIGKILL)
    eventually(lambda: not processes_with(marker))
    assert directory.names() == ["dev"]
    dev()
    os.kill(listed(cli)[0]["pid"], signal.SIGKILL)
    eventually(lambda: listed(cli) == [] and os.listdir(directory.folder()) == [])


def test_the_daemon_keeps_no_secret_in_sight_and_no_descriptor_of_its_starter(cli, project, home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(home / ("long" * 40)))
    secret = f"hush-{os.urandom(8).hex()}"  # Another run of this test may be under way.
    run = shlex.join([*KIDGLOVE, "run", "--name", "n" * 64, "--env", f"KEY={secret}", "--", "printenv", "KEY"])
    assert unsandboxed(f"{run} 7>&1 | cat", project, input="").stdout == f"{secret}\n"
    assert not processes_with(secret)
    assert not [path for path in home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_no_sandbox_reaches_a_named_sandboxs_daemon(dev, sandbox, backend, project, home):
    dev()
    script = f"import os, socket; os.chdir({directory.folder()!r}); socket.socket(socket.AF_UNIX).connect('dev.sock')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    box = sandbox(project, filesystem={"read": [str(home)]} if backend == "native" else {})
    assert "Error" in box.run(["python3", "-c", script]).stderr


def test_another_user_is_hung_up_on(dev):
    if not IS_ROOT:
        pytest.skip("only root can become another user")
    dev()
    os.chmod(f"{directory.folder()}/dev.sock", 0o777)
    os.chmod(directory.folder(), 0o711)
    script = (
        "import os, socket, sys; os.setuid(int(sys.argv[1])); s = socket.socket(socket.AF_UNIX);"
        "s.connect('dev.sock'); print(len(s.recv(1)))"
    )
    heard = [
        subprocess.check_output([sys.executable, "-c", script, user], cwd=directory.folder()) for user in ("0", "65534")
    ]
    assert heard == [b"1\n", b"0\n"]


def test_a_command_s_question_goes_to_its_client(dev, project):
    policy = write(project.parent / "policy.toml", 'approval = "on-request"\n[commands]\nask = ["touch *"]\n')
    dev("--policy", policy)
    box, asked = NamedHandle.open("dev"), []
    for name, answer in (("no", Answer("no", "not today")), ("unanswered", None), ("yes", Answer("once"))):
        box.transport.approver = lambda question, answer=answer: asked.append(question.command) or answer
        result = box.invoke(f"touch {name}").run()
        assert (result.exit_code, (project / name).exists()) == ((0, True) if name == "yes" else (126, False))
    assert asked == ["touch no", "touch unanswered", "touch yes"]
    box.ticket = "0" * 32
    with pytest.raises(SandboxError, match="ticket"):
        box.invoke("true").run()
    box.close()


def test_calls_on_one_connection_do_not_wait_for_each_other(dev, project):
    dev()
    with sandbox_for(NamedHandle.open("dev")) as box, box.start("cat") as waiting:
        box.write_file("made", content := os.urandom(3 << 20))
        assert (project / "made").read_bytes() == box.read_file("made") == content
        assert BashTool(box).run("cd /tmp; pwd").stdout == "/tmp\n"
        assert box.run(["printf", os.fsdecode(b"\xff")]).stdout_bytes == b"\xff"
        assert waiting.poll() is None


def test_a_daemon_of_another_version_is_named():
    ours, theirs = socket.socketpair()
    with theirs:
        greeting = marshal.dumps({"op": "facts", "version": 1})
        theirs.sendall(len(greeting).to_bytes(8, "little") + greeting)
        with pytest.raises(SandboxError, match=f"another version of kidglove started old: end process {os.getpid()}"):
            NamedHandle("old", ours)


def test_a_failure_is_offered_its_grant_on_the_client_s_terminal(dev, project, outside):
    dev("--ask-for-approval", "on-failure")
    ours, theirs = pty.openpty()
    argv = [*KIDGLOVE, "exec", "dev", "--", "cat", outside / "f"]
    with subprocess.Popen(argv, cwd=project, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs) as client:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            while b"grants: --read" not in terminal.readline():
                pass
            eventually(lambda: client.poll() is not None or not terminal.write(b"y\r"))
            assert (client.stdout.read(), client.wait()) == (b"keep", 0)


def test_setup_runs_only_in_a_new_sandbox(cli):
    arguments = ("run", "--name", "dev", "--publish", "0:8000", "--setup", "echo ready >/tmp/f", "--", "cat", "/tmp/f")
    first, second = cli(*arguments), cli(*arguments)
    assert (first.returncode, first.stdout) == (0, "ready\n")
    assert_refused(second, "setup phase ended")
    assert "published at" in first.stderr and second.stderr.startswith(first.stderr)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --name ../up -- true", "cannot name a sandbox"),
        ("run --name '' -- true", "cannot name a sandbox"),
        (f"kill {'n' * 65}", "cannot name a sandbox"),
        ("run --name dev --idle soon -- true", "--idle"),
        ("run --name dev --idle 0 -- true", "--idle"),
        ("run --name dev --read absent/../../absent -- true", "does not exist"),
        ("exec -- true", "name the sandbox"),
        ("exec dev -c true -- true", "not both"),
        ("exec dev --memory 1G -- true", "--memory"),
    ],
)
def test_mistakes_are_explained_and_leave_nothing_behind(cli, arguments, words):
    assert_refused(cli(*shlex.split(arguments)), words)
    assert os.listdir(directory.folder()) == []


def test_each_way_of_running_loads_only_its_own_parts(dev, project):
    def imports(*arguments):
        argv = [sys.executable, "-X", "importtime", "-m", "kidglove", *arguments, "--", "true"]
        lines = subprocess.run(argv, cwd=project, input="", capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in lines.splitlines()}

    dev()
    assert "kidglove.sandbox.named" in (loaded := imports("exec", "dev"))
    assert not loaded & {"kidglove.sandbox.local.runtime", "kidglove.policy.model", "pickle", "asyncio"}
    assert "kidglove.sandbox.named" not in imports("run")


def test_python_attaches_by_name_and_leaves_it_running(dev, cli, tmp_path):
    dev()
    with Sandbox.attach("dev") as box:
        assert box.id == "dev"
        files_work(box, tmp_path)
    assert cli("exec", "dev", "--", "sh", "-c", "cat ~/t/a").stdout == "one"
