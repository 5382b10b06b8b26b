"""The landlock back end on each older kernel interface, and what it refuses."""

import re
import socket

import pytest
from support import fails_inside, unsandboxed

from kidglove import PolicyError, SandboxError
from kidglove.backends.landlock import shortcomings
from kidglove.core.linux import landlock


@pytest.fixture
def backend():
    return "landlock"


@pytest.fixture(params=[1, 2, 3, 4, 5, 6, 9])
def abi(request, monkeypatch):
    forced = min(request.param, landlock.abi())
    monkeypatch.setattr(landlock, "abi", lambda: forced)
    return forced


def test_each_abi_works_and_contains(abi, sandbox, project, outside, monkeypatch):
    box = sandbox(project, filesystem={"read": [outside]})
    assert box.run("echo one > f && echo two > f && cat f ../outside/f").stdout == "two\nkeep"
    monkeypatch.chdir(outside)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind("s")
        for harm in (
            "s.socketpair(s.AF_UNIX, s.SOCK_DGRAM)[0].sendto(b'x', '../outside/s')",
            "os.truncate('../outside/f', 0)",
            "os.open('../outside/f', os.O_RDONLY | os.O_TRUNC)",
            "os.unlink('../outside/f')",
        ):
            script = f'python3 -c "import os, socket as s; {harm}"'
            assert "PermissionError" in box.run(script).stderr
            assert unsandboxed(script, project).returncode == 0


def test_what_an_abi_breaks_is_what_doctor_says(abi, sandbox):
    box = sandbox()
    said = " ".join(shortcomings(abi))
    for claim, code in {
        "renamed": "os.mkdir('d'); open('f', 'w'); os.rename('f', 'd/f')",
        "truncate": "open('g', 'w'); os.truncate('g', 0)",
        "Unix sockets": "socket.socket(socket.AF_UNIX).bind('s')",
    }.items():
        script = f'python3 -c "import os, socket; {code}"'
        if claim in said:
            assert re.search(r"PermissionError|cross-device link", fails_inside(box, script).stderr)
        else:
            assert box.run(script).exit_code == 0


def test_signalling_every_process_is_refused_on_each_abi(abi, sandbox):
    assert "not permitted" in sandbox().run("kill -0 -1").stderr


@pytest.mark.parametrize("key, value", [("hide", ["x"]), ("protect", ["x"]), ("git", "commit"), ("git", "read-only")])
def test_keys_that_it_cannot_enforce_are_refused_by_name(sandbox, project, key, value):
    with pytest.raises(PolicyError, match=f"filesystem.{key}"):
        sandbox(project, filesystem={key: value})


def test_a_grant_that_holds_kidgloves_own_state_is_refused(sandbox, project, home):
    with pytest.raises(PolicyError, match="cannot hide"):
        sandbox(project, filesystem={"write": [home]})


def test_it_refuses_to_start_without_landlock(sandbox, monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 0)
    with pytest.raises(SandboxError, match=r"Linux 5\.13"):
        sandbox()


def test_its_scratch_folders_go_when_it_closes(sandbox, home):
    box = sandbox()
    box.run("mkdir -p a/b/c && touch a/b/c/f && chmod 0 a/b a; mkdir -p $(printf 'd/%.0s' {1..1500})")
    runs = home / ".local/state/kidglove/run"
    assert len(list(runs.iterdir())) == 1
    box.close()
    assert list(runs.iterdir()) == []
