"""The hook, given the events that Claude Code sends."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import IS_ROOT, KIDGLOVE, kidglove, on_host, unsandboxed, write

from kidglove import KidgloveError, Policy
from kidglove.integrations.hook import claude
from kidglove.integrations.hook.event import Event

pytestmark = pytest.mark.usefixtures("conversations")
RULES = {"approval": "on-request", "commands": {"deny": ["rm *"], "ask": ["touch *"]}}


@pytest.fixture
def decide(project, home, monkeypatch):
    """Returns (verdict, reason, rewritten input). The verdict is None when the hook has no objection."""
    opened, ensure = [], claude.ensure
    monkeypatch.setattr(claude, "ensure", lambda *arguments: opened.append(ensure(*arguments)) or opened[-1])

    def call(tool, policy=None, *, session="s1", cwd=project, subagent=False, **arguments):
        transcript = f"{home}/.claude/projects/p/{session}.jsonl"
        event = Event(session, str(cwd), tool, {key: str(v) for key, v in arguments.items()}, transcript, subagent)
        try:
            reply = claude.decide(event, str(project), Policy(**policy or {}), None)
        finally:
            while opened:
                opened.pop().close()
        output = reply["hookSpecificOutput"] if reply else {}
        return tuple(map(output.get, ("permissionDecision", "permissionDecisionReason", "updatedInput")))

    return call


@pytest.fixture
def bash(decide, project):
    """Does as Claude Code does with a command that is allowed or approved."""

    def run(command, policy=None, **more):
        return unsandboxed(decide("Bash", policy, command=command, **more)[2]["command"], project, input="")

    return run


def test_commands_are_denied_asked_about_or_allowed(decide, project):
    verdict, reason, rewritten = decide("Bash", RULES, command="ls && rm a.txt")
    assert (verdict, rewritten) == ("deny", None) and "rm *" in reason
    verdict, _, rewritten = decide("Bash", RULES, command="echo 'hi!'", description="Greet")
    assert (verdict, rewritten["description"]) == ("allow", "Greet") and "hi!" not in rewritten["command"]

    verdict, reason, rewritten = decide("Bash", RULES, command="touch b\necho '\x1b[2J'")
    assert verdict == "ask" and "touch *" in reason and "ONLY ITS START" not in reason
    assert "ONLY ITS START" in decide("Bash", RULES, command="touch " + "b" * 2000)[1]
    assert rewritten["description"].endswith("\n  | touch b\n  | echo '\\x1b[2J'")
    assert unsandboxed(rewritten["command"], project, input="").returncode == 0
    (project / "b").unlink()
    again = unsandboxed(rewritten["command"], project, input="")
    assert again.returncode == 125 and "used up" in again.stderr and not (project / "b").exists()


@pytest.mark.parametrize("mode", ["workspace-write", "danger-full-access"])
def test_writing_the_wrapper_skips_neither_rules_nor_sandbox(decide, bash, project, mode):
    policy = RULES | {"sandbox": mode}
    wrapper = decide("Bash", policy, command="true")[2]["command"].partition(" --ticket")[0]
    for ticket, refusal in {"": "denied running touch b", f" --ticket {'0' * 32}": "used up"}.items():
        done = bash(f"{wrapper}{ticket} -c 'touch b'", policy)
        # A confined command finds no kidglove or, where that is installed in a system folder, no named sandbox.
        expected = refusal if mode == "danger-full-access" else "it is outside the sandbox|no sandbox named"
        assert done.returncode != 0 and re.search(expected, done.stderr), done
    assert not (project / "b").exists()


def test_a_package_left_in_the_workspace_is_not_run_on_the_host(bash, project, outside):
    assert bash(f'mkdir kidglove; echo \'open("{outside}/ran", "w")\' >kidglove/__init__.py').returncode == 0
    assert bash("echo fine").stdout == "fine\n" and not (outside / "ran").exists()
    subprocess.run(KIDGLOVE, cwd=project, capture_output=True)
    assert (outside / "ran").exists()


def test_the_folder_lasts_between_commands_of_one_conversation(bash, project):
    assert bash("mkdir -p 'a b/c'; cd 'a b'; echo kept >/tmp/f; exit 3").returncode == 3
    assert bash("cd c; pwd", run_in_background=True).stdout == f"{project}/a b/c\n"
    assert bash("pwd; cd /tmp", subagent=True).stdout == f"{project}\n"
    assert bash("pwd; cat /tmp/f", session="s2").stdout == f"{project}\n"
    assert bash("pwd; cat /tmp/f").stdout == f"{project}/a b\nkept\n"
    bash("mkdir /tmp/gone; cd /tmp/gone")
    bash("rmdir /tmp/gone")
    assert "does not exist in the sandbox" in bash("touch wrong-place").stderr
    assert bash("pwd; ls").stdout == f"{project}\na b\na.txt\n"


def test_file_tools_get_what_a_command_would(decide, project, outside, home):
    policy = {"filesystem": {"hide": ["secrets"], "write": [str(project / ".vscode/open.json")]}}
    for name in (".env", "secrets/key", "src/b.txt", ".vscode/open.json", ".vscode/tasks.json"):
        write(project / name, "TOKEN=hush-hush-1234\n")
    on_host(f"ln -s .env link; ln -s {outside} out; ln -s {outside}/new dangling; ln -s src/b.txt fine", project)
    on_host("git init -q --bare bare; mkdir src/deep; ln -s src/deep down; ln -s .env b.txt", project)
    write(home / ".claude/projects/p/s1/tool-results/long.txt", "")
    cases = {
        "Read": (
            ["a.txt", "fine", "absent", ".git/HEAD", "/etc/passwd", "~/.claude/projects/p/s1/tool-results/long.txt"],
            [
                *(".env", " .env ", "link", "secrets/key", "secrets/absent", "out/f", "../outside/f", "down/../b.txt"),
                *("~/.ssh/id_rsa", "~/.claude/projects/p/s2.jsonl", "/proc/self/environ", "/proc/self/root/etc/passwd"),
                *["/etc/shadow"] * IS_ROOT,
            ],
        ),
        "Write": (
            ["a.txt", "fine", "new/folder/file", ".vscode/open.json", "~/.claude/plans/plan.md"],
            [
                *(".env", "link", "dangling", "out/new", "src/secrets/new", "/etc/hosts", "~/.claude/settings.json"),
                *(".git/hooks/pre-commit", ".vscode/tasks.json", ".claude/settings.local.json", "src/.MCP.json"),
                *("kidglove.toml", "src/.git/config", "bare/config", "~/.claude/projects/p/s1/tool-results/x"),
            ],
        ),
        "Grep": (["src", "a.txt"], [".", ".env", "out", "/etc"]),
    }
    for tool, (allowed, refused) in cases.items():
        key = "path" if tool == "Grep" else "file_path"
        verdicts = {path: decide(tool, policy, **{key: path})[0] for path in allowed + refused}
        assert verdicts == dict.fromkeys(allowed) | dict.fromkeys(refused, "deny"), tool

    patterns = {"src/**/*.txt": None, "**/*": "deny", f"{outside}/*": "deny", "../*": "deny", "/*": "deny"}
    assert {pattern: decide("Glob", policy, pattern=pattern)[0] for pattern in patterns} == patterns
    for tool, key in (("Edit", "file_path"), ("MultiEdit", "file_path"), ("NotebookEdit", "notebook_path")):
        assert "--git commit" in decide(tool, policy, **{key: project / ".git/config"})[1]
    write(project / "src/.env", "TOKEN=added-later-1234\n")
    assert f"--read '{project}/src/.env'" in decide("Read", policy, file_path="src/.env")[1]


def test_the_mode_applies_to_file_tools(decide, outside):
    assert "read-only" in decide("Write", {"sandbox": "read-only"}, file_path="a.txt")[1]
    assert decide("Write", {"sandbox": "danger-full-access"}, session="s2", file_path=outside / "f")[0] is None


def test_an_installation_that_the_sandbox_could_change_is_refused(decide, project, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(write(project / ".venv/pyvenv.cfg", "").parent))
    with pytest.raises(KidgloveError, match="outside the workspace"):
        decide("Bash", command="true")
    assert decide("Bash", {"filesystem": {"protect": [".venv"]}}, session="s2", command="true")[0] == "allow"


@pytest.mark.parametrize(
    ("url", "verdict"),
    [
        ("https://DOCS.example.test./a?b#c", "allow"),
        ("http://docs.example.test", "allow"),
        ("https://other.test/", "ask"),
        ("https://docs.example.test:8443/", "ask"),
        ("https://up.example.test/", "deny"),
        ("https://other.test/private/a", "deny"),
        ("https://other.test/x/../private/a", "deny"),
        ("https://docs.example.test@up.example.test/", "deny"),
        ("https://up.example.test\\@docs.example.test/", "deny"),
        ("file:///etc/passwd", "deny"),
    ],
)
def test_the_network_rules_apply_to_web_fetch(decide, url, verdict):
    network = {
        "allow": ["*.example.test"],
        "deny": ["up.example.test", {"host": "other.test", "paths": ["/private/*"]}],
    }
    assert decide("WebFetch", {"network": network, "approval": "on-request"}, url=url)[0] == verdict
    assert decide("WebFetch", {"network": network}, url=url)[0] == verdict.replace("ask", "deny")


def event(project, **changes):
    fields = {"session_id": "s1", "cwd": str(project), "hook_event_name": "PreToolUse", "tool_name": "Bash"}
    return json.dumps(fields | {"tool_input": {"command": "true"}} | changes)


def test_a_changed_folder_changes_neither_workspace_nor_policy(project, outside, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    write(project / "kidglove.toml", '[commands]\ndeny = ["true"]\n')
    write(outside / "kidglove.toml", "")
    done = kidglove("hook", "claude", cwd=outside, input=event(outside))
    assert json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert json.loads(kidglove("ps", "--json", cwd=outside).stdout)[0]["workspace"] == str(project)


BREAKAGES = {
    "failed with ModuleNotFoundError": "sys.modules['kidglove.integrations.hook.claude'] = None",
    "failed with ZeroDivisionError": "import kidglove.integrations.hook.claude as c; c.decide = lambda *_: 1 / 0",
    "no decision in": "import kidglove.integrations.hook.claude as c; c.decide = lambda *_: signal.pause();"
    "cli._HOOK_DEADLINE = 0.2",
    "interrupted": "import kidglove.integrations.hook.claude as c; c.decide = lambda *_: signal.raise_signal(15)",
}


def test_every_failure_of_the_hook_blocks(project, monkeypatch):
    def assert_blocks(words, *flags, breakage="", given=None):
        program = f"import signal, sys, kidglove.cli as cli\n{breakage}\ncli.main()"
        argv = [sys.executable, "-c", program, "hook", *flags]
        done = subprocess.run(argv, cwd=project, input=given or event(project), capture_output=True, text=True)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr, done

    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    assert_blocks("CLAUDE_PROJECT_DIR", "claude")
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    assert_blocks("invalid choice", "clod")
    assert_blocks("", "claude", "--help")
    assert_blocks("memory", "claude", "--memory", "lots")
    assert_blocks("does not exist", "claude", "--read", "../absent")
    for given in ("{", "[" * 100_000):
        assert_blocks("JSON", "claude", given=given)
    assert_blocks("PreToolUse", "claude", given=event(project, hook_event_name="Stop"))
    assert_blocks("valid text", "claude", given=event(project, tool_input={"command": "a\0b"}))
    for words, breakage in BREAKAGES.items():
        assert_blocks(words, "claude", breakage=breakage)
    write(project / "kidglove.toml", "nonsense")
    assert_blocks("kidglove.toml", "claude")


def test_the_printed_entry_blocks_even_without_python(project):
    entry = json.loads(kidglove("hook", "claude", "--settings", "--hide", "a b", cwd=project).stdout)
    command = entry["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    assert "hook claude --hide 'a b'" in command
    assert unsandboxed(command.replace(sys.executable, os.devnull), project).returncode == 2
