"""Refusals in real tools' own words, and whether the suggested flag lifts them."""

import json
import shlex
import shutil

import pytest
from support import kidglove, missing, require, write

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
    allowed = kidglove("run", *flags, *shlex.split(denial["fix"].partition(", ")[0]), "-c", script, cwd=project)
    assert (allowed.returncode, allowed.stderr) == (0, "")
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
        ("git remote add origin ../elsewhere", ["--git", "commit"]),
        ("echo > a.txt", ["--sandbox", "read-only"]),
        ("echo A=2 >> .env", []),
        ("sed -i s/a/b/ .envrc", []),
    ],
)
def test_a_refusal_in_the_workspace_names_the_flag_that_lifts_it(project, script, flags):
    write(project / ".env", "A=1\n")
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


def test_a_recorded_network_failure_names_its_host(sandbox):
    result = sandbox().run("cat >&2; exit 6", stdin="curl: (6) Could not resolve host: pkg.example.test\n")
    assert [(denial.kind, denial.target) for denial in result.denials] == [("network", "pkg.example.test")]
