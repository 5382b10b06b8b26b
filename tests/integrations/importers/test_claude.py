import pytest
from support import write

from kidglove import PolicyError

SANDBOXED = {"enabled": True}


def rules(**keys):
    return {"permissions": keys}


@pytest.mark.parametrize(
    ("mode", "sandbox", "expected"),
    [
        (None, {}, ("workspace-write", "untrusted")),
        ("acceptEdits", {}, ("workspace-write", "untrusted")),
        ("auto", {}, ("workspace-write", "untrusted")),
        ("plan", SANDBOXED, ("read-only", "untrusted")),
        ("bypassPermissions", {}, ("workspace-write", "on-request")),
        (None, SANDBOXED, ("workspace-write", "on-request")),
        (None, {"enabled": False, "autoAllowBashIfSandboxed": True}, ("workspace-write", "untrusted")),
        (None, SANDBOXED | {"autoAllowBashIfSandboxed": False}, ("workspace-write", "untrusted")),
        (None, SANDBOXED | {"allowUnsandboxedCommands": False}, ("workspace-write", "never")),
        ("dontAsk", SANDBOXED, ("workspace-write", "never")),
    ],
)
def test_modes(imported, mode, sandbox, expected):
    policy = imported("claude", rules(defaultMode=mode) | {"sandbox": sandbox}).policy
    assert (policy.sandbox, policy.approval) == expected


def test_what_dont_ask_refuses_is_refused(imported):
    assert imported("claude", rules(defaultMode="dontAsk")).decides("make") == "deny"


def test_bash_rules_decide_as_documented(imported):
    result = imported(
        "claude",
        rules(
            allow=["Bash(npm run test:*)", "Bash(make)", "Bash(git *)", "Bash(tox -e 'a b')", "Bash(find:*)"],
            ask=["Bash(git push *)"],
            deny=["Bash(git push --force*)"],
        ),
    )
    expected = {
        "allow": ["npm run test", "npm run test -- -u", "make", "git commit -m x", "tox -e 'a b'"],
        "ask": ["npm run testing", "make install", "git push", "make && touch x", "find . -delete"],
        "deny": ["git push --force-with-lease", "make; git push --force"],
    }
    assert {key: [each for each in expected[key] if result.decides(each) == key] for key in expected} == expected


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("Bash", "ls"),
        ("*", "ls"),
        ("B*", "ls"),
        ("bash (make:*)", "make x"),
        ("Bash(curl * | sh)", "curl a.test | sh"),
        ("Bash(* | sh)", "cat x | sh"),
        ("Bash(* > /etc/*)", "echo x > /etc/x"),
        ("Bash(cat >*)", "cat >x"),
        ("Bash(rm -rf $HOME)", "rm -rf $HOME"),
        ('Bash(rm -rf "$HOME")', 'rm -rf "$HOME"'),
        ("Bash(rm -rf ~)", "rm -rf ~"),
        ("Bash(rm -rf ~/*)", "rm -rf ~/x"),
        ("Bash(A=1 make *)", "A=1 make x"),
        ('Bash(git commit -m "*")', 'git commit -m "a b"'),
        ("Bash(echo 'a*)", "echo 'a b'"),
        ("Bash(git\xa0push *)", "git push x"),
        ("Bash(npm run db:**)", "npm run db:drop"),
        ("Bash(sudo:*)", "sudo ls"),
        ("Bash(time make)", "time make"),
        ("Bash(echo $(id))", "echo $(id)"),
        ("Bash(make # x)", "make # x"),
        ("Bash(run_in_background:true)", "make"),
    ],
)
def test_a_denied_command_stays_denied(imported, rule, command):
    assert imported("claude", rules(deny=[rule], defaultMode="bypassPermissions")).decides(command) == "deny"


@pytest.mark.parametrize("rule", ["Bash(cd x && make)", "Bash(A=1 make)", "Bash(make > x)", 'Bash(make "*")', "*"])
def test_an_allow_that_cannot_be_expressed_is_left_out(imported, rule):
    result = imported("claude", rules(allow=[rule]))
    assert "[commands]" not in result.text and "permissions.allow[0]: left out" in result.notes


def test_a_malformed_denial_fails_the_import(imported):
    with pytest.raises(PolicyError, match=r"permissions.deny\[0\]: expected Tool or"):
        imported("claude", rules(deny=["Bash(rm *"]))


def test_hooks_and_excluded_commands_ask(imported):
    hook = {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "check"}]}]}
    assert imported("claude", {"sandbox": SANDBOXED, "hooks": hook}).decides("make") == "ask"
    result = imported("claude", {"sandbox": SANDBOXED | {"excludedCommands": ["docker"]}})
    assert (result.decides("docker ps"), result.decides("make")) == ("ask", "allow")


def test_path_anchors(imported, project, home):
    denied = ["Read(./.env)", "Read(secrets/**)", "Read(/top)", "Read(//srv/keys/**)", "Read(~/notes)", "Edit(*.lock)"]
    result = imported("claude", rules(deny=denied, ask=["Read(asked)"]), project / ".claude/settings.json")
    hidden = [".env", "a/.env", "a/secrets/b", "top", "/srv/keys/a", home / "notes", "asked"]
    assert all(map(result.hides, hidden)) and result.protects("a/b.lock")
    assert not any(map(result.hides, ["a/top", "/top", "srv/keys", "b.lock"]))


def test_a_single_slash_in_the_users_file_starts_at_its_folder(imported, home):
    write(home / ".claude/data/f", "")
    result = imported("claude", rules(deny=["Read(/x)"], allow=["Read(/data/**)"]), home / ".claude/settings.json")
    assert result.hides(home / ".claude/x") and result.files.read == (str(home / ".claude/data"),)


def test_whole_tools(imported, outside):
    result = imported("claude", rules(deny=["Edit", "WebFetch"], additionalDirectories=["../outside"]))
    assert (result.policy.sandbox, result.files.write, result.denied) == ("read-only", (), ["*"])
    result = imported("claude", rules(deny=["Read"], allow=[f"Read(/{outside}/**)"]))
    assert result.hides("a") and result.files.read == ()


def test_web_fetch_grants_reading_only(imported):
    allow = ["WebFetch(domain:a.test)", "WebFetch(domain:a.*)", "WebFetch"]
    result = imported(
        "claude", rules(allow=allow, deny=["WebFetch(domain:x*.b.test)"], ask=["WebFetch(domain:c.test)"])
    )
    assert (result.allowed, result.denied) == (["a.test (methods GET HEAD)"], ["*.b.test", "c.test"])


@pytest.mark.parametrize(
    "command",
    [
        'curl -H "Authorization: Bearer hunter2x" a.test',
        "curl -H 'X-Api-Key: hunter2x' a.test",
        "curl -u me:hunter2x a.test",
        "curl https://me:hunter2x@a.test",
        "curl a.test/?token=hunter2x",
        "DB_PASSWORD=hunter2x make",
        "export API_KEY='hunter2x'",
        "mysql -u root -phunter2x",
        "tool --api-key hunter2x",
        "tool ghp_hunter2xaaaaaaaaaaaa",
        "tool known-hunter2x",
    ],
)
def test_a_secret_in_a_rule_is_never_copied(imported, command):
    source = rules(allow=[f"Bash({command})"], deny=[f"Bash({command})"], defaultMode="bypassPermissions")
    result = imported("claude", source | {"env": {"MY_TOKEN": "known-hunter2x", "OTHER": "hunter2x"}})
    assert "hunter2x" not in result.text + result.notes
    assert (result.decides(command), result.decides("ls")) == ("deny", "allow")
