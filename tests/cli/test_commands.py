"""The command line, as a script would use it."""

import json
import shlex
import signal
import subprocess

import pytest
from support import KIDGLOVE, eventually, kidglove, require, unsandboxed, write

RUN = shlex.join([*KIDGLOVE, "run"])


@pytest.fixture(autouse=True)
def _native():
    require("native")


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("kidglove: ") and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a command"),
        ("rnu", "invalid choice"),
        ("run --nope -- true", "--nope"),
        ("run --memory lots -- true", "memory"),
        ("run --timeout 0 -- true", "timeout"),
        ("run --env =x -- true", "env"),
        ("run -C absent -- true", "absent"),
        ("run --policy absent -- true", "absent"),
        ("run -c true -- true", "not both"),
        ("run --", "empty"),
        ("run --sandbox read-only --write . -- true", "read-only"),
        ("trust", "kidglove init"),
    ],
)
def test_a_mistake_is_explained_with_status_125(tmp_path, arguments, words):
    assert_refused(kidglove(*arguments.split(), cwd=tmp_path), words)


def test_home_and_the_root_are_never_an_implicit_workspace(home):
    for folder in (home, "/"):
        assert_refused(kidglove("run", "--", "true", cwd=folder), "-C")


@pytest.mark.parametrize(
    ("script", "status", "stdout", "stderr"),
    [
        ("{} -c 'echo out; echo err >&2; exit 3'", 3, "out\n", "err\n"),
        ("{} -- absent", 127, "", "kidglove: absent: command not found\n"),
        ("{} -- yes | head -1; exit $PIPESTATUS", 141, "y\n", ""),
        ("{} -c 'for n in `seq 200`; do echo a; echo b >&2; done' 2>&1", 0, "a\nb\n" * 200, ""),
        ("{} -- cat <&-", 0, "", ""),
        ("{} -c 'echo a; exit 4' >&- 2>&-", 4, "", ""),
        ("yes | {} -- head -1", 0, "y\n", ""),
        ("echo 'echo from a shell' | {}", 0, "from a shell\n", ""),
        ("A=1 B=2 {} --env A --env C=x=y -c 'echo $A,$B,$C'", 0, "1,,x=y\n", ""),
        ("{0} -c 'echo kept > ~/.f; echo > /tmp/f'; {0} -c 'cat ~/.f; test -e /tmp/f'", 1, "kept\n", ""),
    ],
    ids=lambda value: str(value)[:24],
)
def test_it_behaves_in_a_shell_like_the_command_itself(tmp_path, script, status, stdout, stderr):
    done = unsandboxed(script.format(RUN), tmp_path, input="")
    assert (done.returncode, done.stdout, done.stderr) == (status, stdout, stderr)


def test_streamed_output_is_not_subject_to_the_output_limit(tmp_path):
    write(tmp_path / "kidglove.toml", '[limits]\noutput = "1K"\n')
    done = kidglove("run", "--", "head", "-c", "3M", "/dev/zero", cwd=tmp_path)
    assert (done.returncode, len(done.stdout), done.stderr) == (0, 3 << 20, "")


def test_json_is_one_object_that_names_the_limit(tmp_path):
    done = kidglove("run", "--json", "--timeout", "0.5s", "-c", r"printf 'a\377'; sleep 30", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert report.pop("duration") > 0
    assert report == {"exit_code": 124, "stdout": "a\ufffd", "stderr": "", "limit": "timeout", "denials": []}
    assert done.returncode == 124 and "--timeout" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_signals_reach_the_command(tmp_path, number):
    script = f"trap 'exit 42' {int(number)}; echo ready; for n in `seq 999`; do sleep 0.02; done"
    argv = ["env", "--default-signal", *KIDGLOVE, "run", "-c", script]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(number)
        assert client.wait(30) == 42


def test_a_signal_ends_it_even_when_nobody_reads_its_output(tmp_path):
    argv = [*KIDGLOVE, "run", "-c", "(sleep 0.2; touch ready) & exec yes"]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        eventually((tmp_path / "ready").exists)
        client.terminate()
        assert client.wait(10) == 143


def test_a_found_policy_widens_only_while_it_is_trusted(project, outside):
    policy = write(project / "kidglove.toml", f'[filesystem]\nread = ["{outside}"]\n')
    read = ("run", "--", "cat", outside / "f")
    assert_refused(kidglove(*read, cwd=project), "kidglove trust")
    assert str(outside) in kidglove("trust", cwd=project).stderr
    assert kidglove(*read, cwd=project).stdout == "keep"
    policy.write_text(policy.read_text() + 'git = "commit"\n')
    assert_refused(kidglove(*read, cwd=project), "kidglove trust")


def test_init_writes_a_policy_that_runs_and_overwrites_none(project):
    assert kidglove("init", cwd=project).returncode == 0
    done = kidglove("run", "--", "true", cwd=project)
    assert (done.returncode, done.stderr) == (0, "")
    assert_refused(kidglove("init", cwd=project), "exists already")


def test_doctor_says_what_enforces_each_limit(tmp_path):
    done = kidglove("doctor", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("native: works", "memory", "pids", "cpu", "disk", "\ndesktop: "))
