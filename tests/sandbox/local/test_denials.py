"""Refusals in real tools' own words, and whether the suggested flag lifts them."""

import json
import os
import shlex
import shutil

import pytest
from support import kidglove, make_repository, missing, require, write

READS = {
    "coreutils": "cat {}/f",
    "cd": "cd {}",
    "bash": "bash {}/script",
    "program": "{}/script",
    "dash": "dash -c 'cat < {}/f'",
    "python": "python3 -Sc 'open(\"{}/f\")'",
    "node": "node -e 'fs.readFileSync(\"{}/f\")'",
}
WRITES = {
    "coreutils": "touch {}/new",
    "mkdir": "mkdir {}/new",
    "cp": "cp a.txt {}/new",
    "bash": "echo > {}/new",
    "dash": "dash -c 'echo > {}/new'",
    "python": 'python3 -Sc \'import pathlib; pathlib.Path("{}/new").write_text("")\'',
    "node": 'node -e \'fs.writeFileSync("{}/new", "")\'',
}


def granted(project, script, *flags):
    """The one denial of a failing script, after checking that its fix makes the script succeed in silence."""
    require("native")
    if script.startswith("node") and not shutil.which("node"):
        missing("node")
    refused = kidglove("run", "--json", *flags, "-c", script, cwd=project)
    assert refused.returncode and len(json.loads(refused.stdout)["denials"]) == 1, refused
    [denial] = json.loads(refused.stdout)["denials"]
    assert refused.stderr.count("\n") == 1 and denial["fix"] in refused.stderr
    allowed = kidglove("run", *flags, *shlex.split(denial["fix"]), "-c", script, cwd=project)
    assert (allowed.returncode, [line for line in allowed.stderr.splitlines() if "To restore" not in line]) == (0, [])
    return denial


@pytest.mark.parametrize("tool", READS)
def test_a_read_outside_suggests_reading_and_no_more(project, outside, tool):
    write(outside / "script", "#!/bin/sh\n").chmod(0o755)
    assert granted(project, READS[tool].format(outside))["fix"].startswith("--read ")


@pytest.mark.parametrize("tool", WRITES)
def test_a_write_outside_suggests_its_folder(project, outside, tool):
    assert granted(project, WRITES[tool].format(outside))["fix"] == f"--write {outside}"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("git commit -q --allow-empty -m next", []),
        ("echo > a.txt", ["--sandbox", "read-only"]),
        ("echo A=2 >> .env", []),
        ("sed -i s/a/b/ .envrc", []),
    ],
)
def test_a_refusal_in_the_workspace_names_the_flag_that_lifts_it(project, script, flags):
    write(project / ".env", "A=secret\n")
    write(project / ".envrc", "a\n")
    assert granted(project, script, *flags)["kind"] == "write"


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_what_the_policy_did_not_cause_is_no_denial(sandbox, project, outside):
    box = sandbox(project)
    for script in [
        "git status; git log; ls -la",
        "cat absent /absent /etc/absent /tmp/absent-too",
        f"cat {outside}/absent",
        f"{outside}/absent",
        "echo > absent/f",
        "./a.txt",
        "touch mine; chmod 0 mine; cat mine",
        "echo \"touch: cannot touch '/etc/x': Read-only file system\"",
        "echo 'cat: /etc/passwd: Permission denied'",
    ]:
        assert box.run(script).denials == [], script


@pytest.mark.parametrize("flags", [[], ["--git", "commit"]])
@pytest.mark.parametrize(
    ("script", "dot_git"), [("rm -rf foo", "foo/.git"), ("mv foo bar", "foo/.git"), ("rm -rf .git", ".git")]
)
def test_removing_a_repository_is_one_denial_that_names_its_git_folder(project, script, dot_git, flags):
    make_repository(project / "foo")
    assert shlex.split(granted(project, script, *flags)["fix"]) == ["--write", f"{project}/{dot_git}"]


def test_removing_a_stale_lock_file_needs_no_more_than_commit_mode(project):
    write(project / ".git/index.lock", "")
    assert granted(project, "rm .git/index.lock")["fix"] == "--git commit"


def test_git_in_a_part_of_a_repository_suggests_its_root(project):
    part = write(project / "a/b/f", "").parent
    assert shlex.split(granted(part, "git status", "--review")["fix"]) == ["-C", str(project)]


def test_neither_a_home_nor_a_plain_folder_is_suggested_as_a_repository(sandbox, home, outside):
    for workspace in (write(make_repository(home) / "notes/f", "").parent, outside):
        result = sandbox(workspace).run("git status")
        assert "not a git repository" in result.stderr and result.denials == []


@pytest.mark.parametrize("path", [".pyenv/versions/3/lib/python3/site-packages/x", ".local/lib/python3"])
def test_a_refusal_of_pip_suggests_a_virtual_environment(sandbox, project, home, monkeypatch, path):
    for folder in (".pyenv/shims", ".pyenv/versions/3/lib/python3/site-packages", ".local/bin", ".local/lib"):
        (home / folder).mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{home}/.pyenv/shims:{home}/.local/bin:{os.environ['PATH']}")
    [denial] = sandbox(project).run(f"exec -a pip mkdir -p {home}/{path}").denials
    assert "python3 -m venv" in denial.fix and "--write" not in denial.fix


@pytest.mark.parametrize(
    ("backend", "said", "expected"),
    [
        ("landlock", "curl: (6) Could not resolve host: pkg.example.test", []),
        # Every lookup reaches the proxy, so one that it did not report was not refused.
        ("native", "curl: (6) Could not resolve host: pkg.example.test", []),
        ("native", "socket.gaierror: [Errno -3] Temporary failure in name resolution", []),
        ("native", "Error: connect ENETUNREACH 192.0.2.1:80", [("192.0.2.1:80", "--allow-host 192.0.2.1:80")]),
    ],
)
def test_a_recorded_network_failure_names_its_host(sandbox, said, expected):
    result = sandbox().run("cat >&2; exit 6", stdin=said)
    assert [(denial.target, denial.fix) for denial in result.denials] == expected


def test_a_refused_lookup_is_reported_once(sandbox):
    result = sandbox().run("python3 -Sc 'import socket; socket.gethostbyname(\"pkg.example.test\")'")
    assert [(denial.kind, denial.target) for denial in result.denials] == [("network", "pkg.example.test")]
