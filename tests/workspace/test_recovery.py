"""Sweeping up after a client that was killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, on_host, require, write

from kidglove.policy.paths import state_folder
from kidglove.workspace import recovery

# As stored by version 1. Later versions must go on reading it.
JOURNAL = """{"version": 1, "started_ns": 1700000000000000000, "writable": ["ROOT"], "scanned": ["ROOT"],
"protected_names": [".envrc", ".mcp.json"], "protect": [["ROOT", "Makefile"]], "hide": [["ROOT", "private/**"]],
"granted": ["ROOT/ok/.envrc"], "git_commit": true, "hooks_path": null,
"host_paths": ["ROOT/.git", "ROOT/.git/config", "ROOT/.git/hooks", "ROOT/.mcp.json"],
"reserved": ["ROOT/.git/commondir"]}"""
CLIENT = """
import sys, kidglove
box = kidglove.Sandbox(".")
box.run("touch up; until test -e go; do sleep 0.01; done; mkdir a; echo x > a/.envrc; sleep 600")
"""


def leave_journal(text):
    return write(Path(state_folder("run")) / "0badf00d/journal.json", text)


def test_what_a_killed_client_missed_is_swept_at_the_next_start(sandbox, project):
    require("native")
    write(project / ".mcp.json", "{}")
    with subprocess.Popen([sys.executable, "-c", CLIENT], cwd=project) as client:
        try:
            eventually((project / "up").exists)
            client.send_signal(signal.SIGSTOP)
            os.waitpid(client.pid, os.WUNTRACED)
            (project / "go").touch()
            eventually((project / "a/.envrc").exists)
        finally:
            client.kill()
    assert [denial.target for denial in sandbox(project).run("true").denials] == [f"{project}/a/.envrc"]
    assert (project / "a/.envrc.quarantined").exists()
    assert (project / ".mcp.json").exists()


def test_a_version_1_journal_is_still_understood(project):
    new = (".git/commondir", "Makefile", "a/.envrc")
    for name in (*new, ".mcp.json", "ok/.envrc"):
        write(project / name, "")
    journal = leave_journal(JOURNAL.replace("ROOT", str(project)))
    cleared, moved = recovery.sweep()
    assert (cleared, sorted(each.path for each in moved)) == (1, [f"{project}/{name}" for name in new])
    assert not journal.parent.exists()


@pytest.mark.parametrize(("text", "kept"), [('{"version": 2}', True), ('{"vers', False), ("[1]", False)])
def test_a_later_journal_is_left_alone_and_a_damaged_one_is_cleared(text, kept):
    journal = leave_journal(text)
    recovery.sweep()
    assert journal.exists() == kept


@pytest.mark.parametrize(
    "plant",
    [
        "echo ../decoy > .git/commondir; mkdir decoy; git config -f decoy/config include.path ../.envrc",
        "git config -f .git/config.worktree include.path ../.envrc",
        "mkdir .git/hooks; ln -s ../../.envrc .git/hooks/pre-push",
    ],
)
def test_planted_git_files_cannot_pass_off_a_new_protected_file_as_the_hosts(project, plant):
    on_host(f"rm -r .git/hooks; touch .envrc; {plant}", project)
    journal = json.loads(JOURNAL.replace("ROOT", str(project)))
    journal["host_paths"].remove(f"{project}/.git/hooks")
    journal["reserved"] += [f"{project}/.git/hooks", f"{project}/.git/config.worktree"]
    leave_journal(json.dumps(journal))
    assert len(recovery.sweep()[1]) == 2
    assert not (project / ".envrc").exists()
