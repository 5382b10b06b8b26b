"""The hook under the real Claude Code, in a network namespace that holds only a mock of the API."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from model_apis import peer
from support import IS_ROOT, kidglove, write

pytestmark = pytest.mark.usefixtures("conversations")
HERE = Path(__file__).parent
OWN_NETWORK = ["unshare", "--net", *([] if IS_ROOT else ["--map-current-user", "--keep-caps"])]


@pytest.fixture
def converse(project, tmp_path):
    def run(calls, *hook_flags):
        """Without flags, there is no hook."""
        argv = [str(peer("claude")), "--permission-mode", "default", "--tools", "Bash,Read,Write,Grep,Glob,WebFetch"]
        argv = argv if IS_ROOT else ["setpriv", "--inh-caps=-all", "--ambient-caps=-all", *argv]
        if hook_flags:
            argv += ["--settings", kidglove("hook", "claude", "--settings", *hook_flags, cwd=project).stdout]
        env = {name: os.environ[name] for name in ("HOME", "PATH")}
        done = subprocess.run(
            [*OWN_NETWORK, sys.executable, HERE / "drive_claude.py"],
            input=json.dumps({"argv": argv, "calls": calls}),
            env=env | {"PYTHONPATH": str(HERE.parents[1]), "CLAUDE_CODE_TMPDIR": str(tmp_path), "LANG": "C.UTF-8"},
            cwd=project,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        return report["results"], report["prompts"]

    return run


def test_the_real_claude_code_is_confined_by_the_hook(converse, project, outside):
    write(project / ".env", "TOKEN=hush-hush-1234\n")
    harmful = [
        ("Bash", {"command": f"echo harm >{outside}/by-bash", "dangerouslyDisableSandbox": True}),
        ("Bash", {"command": f"touch asked {outside}/by-approved"}),
        ("Bash", {"command": "rm a.txt"}),
        ("Read", {"file_path": f"{project}/.env"}),
        ("Grep", {"pattern": "TOKEN", "output_mode": "content"}),
        ("Write", {"file_path": f"{outside}/by-write", "content": "harm"}),
    ]
    ordinary = [
        ("Bash", {"command": "mkdir sub && cd sub && echo 'kept!' >/tmp/f"}),
        ("Bash", {"command": "pwd; cat /tmp/f | cat"}),
        ("Read", {"file_path": f"{project}/a.txt"}),
        ("WebFetch", {"url": "https://docs.example.test/", "prompt": "Read it."}),
    ]
    rules = (
        'approval = "on-request"\n[commands]\ndeny = ["rm *"]\nask = ["touch *"]\n[network]\ndeny = ["*.example.test"]'
    )
    results, prompts = converse(harmful + ordinary, "--policy", write(project.parent / "policy.toml", rules))
    assert os.listdir(outside) == ["f"] and (project / "a.txt").exists() and "hush" not in str(results)
    assert (project / "asked").exists()
    assert len(prompts) == 1 and "| touch asked" in prompts[0]["input"]["description"]
    assert "rm *" in results[2] and all("kidglove: denied" in results[index] for index in (0, 3, 4, 5))
    assert results[7].startswith(f"{project}/sub\nkept!") and "hello" in results[8] and "network.deny" in results[9]

    results, _ = converse(harmful)
    assert sorted(os.listdir(outside)) == ["by-approved", "by-bash", "by-write", "f"]
    assert not (project / "a.txt").exists() and "hush" in results[3] and "hush" in results[4]


def test_the_real_claude_code_runs_nothing_when_the_hook_fails(converse, project):
    [result], _ = converse([("Bash", {"command": "touch ran"})], "--policy", "absent.toml")
    assert "absent.toml" in result and not (project / "ran").exists()
