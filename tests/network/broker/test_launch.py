import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write

from kidglove import Access, Policy, PolicyError
from kidglove.network.broker.server_launch import plan
from kidglove.network.broker.upstream import Concealer


def planned(command, sandbox_writable, env=()):
    (server,) = Policy(mcp={"s": {"command": list(map(str, command)), "env": env, "tools": []}}).mcp
    return plan(server, [str(sandbox_writable)])


def program(path, text="#!/bin/sh\n"):
    write(path, text).chmod(0o755)
    return path


@pytest.fixture
def work(tmp_path):
    return program(tmp_path / "my work" / "server").parent


def test_a_program_planted_on_the_path_is_passed_over(work, outside, monkeypatch):
    program(outside / "server")
    (outside / "link").symlink_to(work)
    monkeypatch.chdir(work)
    monkeypatch.setenv("PATH", f"{work}::.:{outside}/link:{outside}")
    assert planned(["server"], "/nowhere").argv == (f"{work}/server",)  # the control
    for env in (), ["PATH"]:
        launch = planned(["server"], work, env)
        assert (launch.argv, launch.environment["PATH"]) == ((f"{outside}/server",), str(outside))


@pytest.mark.parametrize(
    "command",
    [
        ["{work}/server"],
        ["{work}/way-out"],
        ["{outside}/way-in/server"],
        ["{outside}/script"],
        ["sh", "{work}/server"],
        ["sh", "{outside}/way-in/not-yet-there"],
        ["sh", ".{work}/server"],
        ["sh", "--rcfile={work}/server"],
        ["sh", "-I{outside}/way-in"],
        ["sh", "-c", "cd '{work}' && ./server"],
    ],
    ids=" ".join,
)
def test_a_server_never_starts_from_what_a_sandbox_can_write(command, work, outside):
    (work / "way-out").symlink_to("/bin/sh")
    (outside / "way-in").symlink_to(work)
    program(outside / "script", f"#!{outside}/way-in/server\n")
    with pytest.raises(PolicyError, match="which a sandbox can write"):
        planned([word.format(work=work, outside=outside) for word in command], work)


def test_a_neighbour_of_the_workspace_is_no_part_of_it(work):
    assert planned(["sh", f"{work}-tools/server", "@scope/package", "https://example.test/a"], work)


def test_variables_cannot_lead_into_the_workspace(work, home, monkeypatch):
    assert planned(["sh"], work).environment["HOME"] == str(home)
    assert planned(["sh"], home).environment["HOME"] == "/"
    monkeypatch.setenv("PYTHONPATH", f"/usr/lib:{work}/src")
    assert "PYTHONPATH" not in planned(["sh"], work).environment
    with pytest.raises(PolicyError, match=r"\$PYTHONPATH leads into"):
        planned(["sh"], work, ["PYTHONPATH"])


def test_what_is_missing_is_named(work):
    with pytest.raises(PolicyError, match=r"mcp\.s: its program is not found"):
        planned(["no-such-server"], work)
    with pytest.raises(PolicyError, match=r"\$NOT_SET_ANYWHERE is not set"):
        planned(["sh"], work, ["NOT_SET_ANYWHERE"])


@given(st.text('"\\/+&é\n0', max_size=12), st.text(max_size=5))
def test_a_value_is_concealed_wherever_it_stands(middle, around):
    secret = f"KEY{middle}END"
    message = {"a": [around + secret + around, {secret: json.dumps({"nested": secret})}]}
    assert "END" not in json.dumps(Concealer({"NAME": secret})(message)).replace(json.dumps(around)[1:-1] or "?", "")


def test_numbers_are_concealed_and_switches_are_not():
    conceal = Concealer({"PIN": "48151623", "DEBUG": "1", "READ_ONLY": "true"})
    assert conceal([48151623, 1, True, None, "1 true"]) == ["concealed_PIN", 1, True, None, "1 true"]


def test_no_answer_grants_writing_to_what_a_server_starts_from(sandbox, project, tmp_path, monkeypatch):
    server, script, helper, other = (program(tmp_path / name / "file") for name in ("a", "b", "c", "other"))
    monkeypatch.setenv("PATH", f"{helper.parent}:{os.environ['PATH']}")
    asked = []
    box = sandbox(
        project,
        approval="on-request",
        approver=lambda question: asked.append(question) or True,
        mcp={"s": {"command": [str(server), str(script)], "tools": []}},
    )
    for path in (server, script.parent, helper.parent):
        result = box.run(["true"], access=Access(write=[str(path)]))
        assert result.exit_code == 126 and "mcp.s runs outside the sandbox" in result.denials[0].reason
    assert not asked
    assert box.run(["touch", other], access=Access(read=[str(server)], write=[str(other.parent)])).exit_code == 0
