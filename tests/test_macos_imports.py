"""What needs no sandbox works on macOS, as far as a simulation of it can show."""

import json

import pytest
from macos import on_a_mac
from support import write


def cli(*arguments, cwd):
    done = on_a_mac("-m", "kidglove", *arguments, cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_the_simulation_takes_linux_away(tmp_path):
    code = """import ctypes, os, select, socket
for each in ("os.O_PATH", "select.epoll", "socket.MSG_NOSIGNAL", "ctypes.CDLL('libc.so.6')", "open('/proc/version')"):
    try:
        print(eval(each))
    except (AttributeError, OSError):
        pass
"""
    done = on_a_mac("-c", code, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_package_and_policies_work_and_seatbelt_is_the_default(tmp_path):
    write(tmp_path / "p.toml", '[network]\nallow = ["example.test"]\n')
    code = "from kidglove import *; p = Policy.load('p.toml'); print(p.backend, p.limits.or_defaults().pids)"
    done = on_a_mac("-c", code, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("seatbelt 4096\n", "")


def test_check_and_import_work(project):
    write(project / "p.toml", '[commands]\ndeny = ["git push *"]\n')
    checked = cli("check", "--policy", "p.toml", "--json", "-c", "ls && git push origin", cwd=project)
    assert json.loads(checked.stdout)["decision"] == "deny"
    write(project / "srt.json", '{"network": {"allowedDomains": ["example.test"]}}')
    assert "example.test" in cli("import", "srt", "srt.json", cwd=project).stdout


@pytest.mark.parametrize("command", ["init", "trust", "log", "learn"])
def test_the_other_portable_commands_work(project, command):
    if command == "trust":
        write(project / "kidglove.toml", "")
    assert cli(command, cwd=project).returncode == 0


def test_doctor_says_what_is_missing(project):
    assert "sandbox-exec" in cli("doctor", cwd=project).stdout


@pytest.mark.parametrize("flags", [("--backend", "process"), ("--sandbox", "danger-full-access")])
def test_commands_run_without_a_boundary_if_asked(project, flags):
    done = cli("run", *flags, "-c", "cat a.txt; exit 3", cwd=project)
    assert (done.returncode, done.stdout) == (3, "hello\n")


@pytest.mark.parametrize(
    "words", ["gc", "run --review -- true", "run --backend native -- true", "run --memory 1G -- true"]
)
def test_what_needs_linux_is_refused_in_words(project, words):
    done = cli(*words.split(), cwd=project)
    assert done.returncode == 125 and any(why in done.stderr for why in ("Linux", "darwin", "limits.memory"))
