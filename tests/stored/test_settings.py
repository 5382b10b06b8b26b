"""Policies, trust, homes, saved answers, the audit log and the record of a killed sandbox."""

import json

from stored.account import HOME
from stored.trees import LIST, parsed


def test_a_policy_with_every_key_means_the_same(account):
    code = """
    assert Policy.load("every-key.toml") == Policy(
        sandbox="workspace-write", approval="on-request", backend="native", isolation="shared-kernel",
        image="tiny:1", devices=["/dev/fuse"], env={"pass": ["NODE_ENV", "RUST_*"], "set": {"STAGE": "test"}},
        filesystem={
            "read": [sys.argv[1] + "/data"], "write": [sys.argv[1] + "/reports"], "unprotect": [".envrc"],
            "hide": [sys.argv[1] + "/policies/secrets"], "protect": [sys.argv[1] + "/policies/**/Makefile"],
            "git": "commit",
        },
        network={
            "allow": ["api.example.test", {"host": "files.example.test", "methods": "GET", "paths": "/public/*"}],
            "deny": ["bad.example.test"], "setup": ["mirror.example.test:8443"], "private": ["10.1.0.0/16"],
            "resolve": {"api.example.test": "10.1.2.3"},
        },
        credentials={"MODEL_KEY": {"hosts": ["api.example.test"], "from_file": sys.argv[1] + "/model-key"}},
        commands={"allow": ["make *"], "ask": ["git push *"], "deny": ["shred *"]},
        mcp={"tracker": {"command": ["tracker", "stdio"], "env": ["TRACKER_TOKEN"], "tools": ["get_*"]}},
        limits={"memory": 2 << 30, "cpus": 1.5, "pids": 200, "disk": 1 << 30, "timeout": 600, "output": 1 << 20},
    )
    print(Policy.discover(".") == Policy())  # the file from `kidglove init`
    """
    assert account.python(code, HOME, cwd="policies").stdout == "True\n"


def test_a_trusted_policy_is_still_trusted_and_only_as_it_was(account):
    assert account.kidglove("run", "-c", "echo $GRANTED", cwd="trusted").stdout == "yes\n"
    with open(account.home / "trusted/kidglove.toml", "a") as policy:
        policy.write("# edited\n")
    assert "has changed since it was trusted" in account.kidglove("run", "true", cwd="trusted", status=125).stderr


def test_a_workspace_gets_its_home_back(account):
    listed = account.kidglove("run", "-c", f"cd; {LIST}", cwd="with-home").stdout
    expected = {".cache": "folder 700", ".cache/item": "644 cached", "link": "-> .cache/item"}
    assert parsed(listed).items() >= expected.items()  # beside what kidglove itself shows there


def test_saved_answers_are_listed_and_still_spare_the_question(account):
    assert account.kidglove("approve", "--saved", cwd="answered").stdout.splitlines() == [
        "echo asked",
        f"--read {HOME}/data",
        f"--write {HOME}/reports",
        "--allow-host api.example.test",
        "--git commit",
    ]
    code = """
    with Sandbox(".", Policy(approval="on-request", commands={"ask": ["echo *"]})) as box:
        print([box.run(each).exit_code for each in ("echo asked", "echo other", "cp ../data/table ../reports")])
    """
    assert account.python(code, cwd="answered").stdout == "[0, 126, 0]\n"
    assert (account.home / "reports/table").read_text() == "rows\n"


def test_the_audit_log_is_read_whole_and_continued(account):
    (log,) = account.home.glob(".local/state/kidglove/logs/logged-*.jsonl")
    stored = list(map(json.loads, log.read_text().splitlines()))
    assert len(stored) == 15
    shown = account.kidglove("log", cwd="logged").stdout.splitlines()
    assert [line.split()[3] for line in shown] == [record["event"] for record in stored]
    assert "sh -c 'exit 3'" in shown[2] and "status 3" in shown[3] and "keep it" in shown[5]
    assert f'"{HOME}/data/table"' in account.kidglove("learn", cwd="logged").stdout

    account.kidglove("run", "true", cwd="logged")
    records = list(map(json.loads, account.kidglove("log", "--json", cwd="logged").stdout.splitlines()))
    assert records[:15] == stored
    assert records[-1]["event"] == "exit" and records[-1]["sandbox"] != stored[0]["sandbox"]


def test_a_killed_sandboxs_session_is_cleared_away_and_its_workspace_is_not_touched(account):
    account.kidglove("run", "true", cwd="killed")
    folder = account.home / "killed"
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert {name: text for name, text in files.items() if not name.startswith(".git/")} == {
        ".mcp.json": "{}\n",
        "Makefile": "planted\n",
        "a/.envrc": "planted\n",
    }
    assert not list(account.home.glob(".local/state/kidglove/run/*"))
