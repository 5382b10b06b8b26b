"""Starlark rules, alone and beside the real `codex execpolicy check`. The cases are model-written."""

import json
import random
import shlex
import sys

import pytest
from support import PEERS, missing, require, write

from kidglove import Policy, PolicyError, Sandbox
from kidglove.integrations.importers import codex_rules

RULES = """
def forbid(*words):
    prefix_rule(pattern = list(words), decision = "forbidden", justification = f"no {words}")

prefix_rule(pattern = ["git"])
prefix_rule(["git", ["push", "reset"]], "prompt", match = ["git push x", ["/bin/git", "reset"]],
    not_match = ["git pull"])
forbid("git", "push", "--force")
for tool in ["npm", "pnpm"]:
    prefix_rule(pattern = [tool, ["test", "run"]], decision = "allow")
    forbid(tool, "publish")
prefix_rule(pattern = [["make", "tox"], ["*", "a b", "", "it's", "$x", "a;b", "é", "#", "~", "?"]])
prefix_rule(pattern = ["make", "a", "*"], decision = "prompt")
forbid("/opt/tool", "x")
"""
OURS = {"allow": "allow", "prompt": "ask", "forbidden": "deny"}
QUIET = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
REFUSED = {
    'prefix_rule(["a"], match = ["b hunter2"])': r"prefix_rule 1: match\[0\] does not match",
    'prefix_rule(["a"], not_match = ["/bin/a hunter2"])': r"not_match\[0\] matches",
    'prefix_rule(["a"], match = ["/bin/a"])\nhost_executable("a", ["/usr/bin/a"])': "does not match",
    'prefix_rule(["a"], "hunter2")': "decision: expected allow, prompt or forbidden",
    'prefix_rule(["a"], decison = "forbidden")': "takes only pattern, decision",
    'prefix_rule(["a", []])': "at least one word",
    'prefix_rule("hunter2")': "expected a list",
    'network_rule("*.a.test", "https", "allow")': "without wildcards",
    '\nx = "hunter2" +\n': "line 2: not valid Starlark",
    'fail("hunter2")': "line 1: Starlark fails",
    'print("hunter2")': "a name is not defined",
    'load("hunter2", "x")': r"load\(\) is not available",
}


@pytest.fixture
def codex(tmp_path):
    """Checks each (rules, argv) with the real Codex, in a sandbox that has no network. None is a refused file."""
    binaries = list(PEERS.glob("node_modules/@openai/codex-linux-*/vendor/*/bin/codex"))
    if not binaries:
        missing("Codex is not installed")
    require("native")
    folder = write(tmp_path / "peer/home/config.toml", QUIET).parents[1]

    def check(cases):
        lines = []
        for number, (rules, argv) in enumerate(cases):
            write(folder / f"{number}.rules", rules)
            words = [str(binaries[0]), "execpolicy", "check", "--rules", f"{number}.rules", "--", *argv]
            lines.append(f"{shlex.join(words)} || echo null")
        policy = Policy(filesystem={"read": [binaries[0]]}, env={"set": {"CODEX_HOME": str(folder / "home")}})
        with Sandbox(folder, policy) as box:
            return [json.loads(line) for line in box.run("\n".join(lines)).stdout.splitlines()]

    return check


def test_imported_rules_decide_as_codex_does(imported, codex, tmp_path):
    write(tmp_path / "codex/rules/a.rules", RULES)
    strict, lax = (imported("codex", f'approval_policy = "{each}"') for each in ("untrusted", "on-request"))
    lines = [
        *("git", "git commit", "git push", "git push --force x", "git push x --force", "git pushed", "gitk"),
        *("git 'push --force'", "git 'push x'", "npm test", "npm 'test x'", "pnpm publish -f", "npm", "make '*'"),
        *("make x", "make 'a b'", "make a b", "make ''", "make", "make a '*'", "make a x", "/opt/tool x", "tool y"),
    ]
    words = ["*", "a b", "a", "", "it's", "$x", "a;b", "é", "#", "~", "?", "push", "reset", "--force", "run", "publish"]
    chance = random.Random(1)
    cases = [shlex.split(line) for line in lines]
    cases += [[chance.choice(["git", "npm", "make", "tox"]), *chance.choices(words, k=2)] for _ in range(80)]
    cases = [argv for argv in cases if argv[:2] != ["git", "--force"]]  # the next test has this
    # With no rule matched, the approval mode decides: the two policies then differ.
    meaning = {("ask", "allow"): None, **{(ours, ours): theirs for theirs, ours in OURS.items()}}
    theirs = [answer.get("decision") for answer in codex([(RULES, argv) for argv in cases])]
    assert set(theirs) == {None, *OURS}
    ours = [meaning[strict.decides(shlex.join(argv)), lax.decides(shlex.join(argv))] for argv in cases]
    assert [(argv, a, b) for argv, a, b in zip(cases, ours, theirs, strict=True) if a != b] == []


def test_we_are_stricter_where_codex_does_not_see_the_command(imported, codex):
    result = imported("codex", RULES, "a.rules")
    lines = ["env npm publish", "timeout 5 npm publish", "/usr/bin/npm publish", "bash -lc 'npm publish > x'"]
    assert codex([(RULES, shlex.split(line)) for line in lines]) == [{"matchedRules": []}] * len(lines)
    assert {result.decides(line) for line in lines} == {"deny"}
    lines = ["git -C dir push", "git --force run"]
    assert [answer["decision"] for answer in codex([(RULES, line.split()) for line in lines])] == ["allow"] * 2
    assert {result.decides(line) for line in lines} == {"ask"}


def test_codex_refuses_the_same_files(codex):
    assert codex([(rules, ["z"]) for rules in ["", *REFUSED]]) == [{"matchedRules": []}] + [None] * len(REFUSED)


@pytest.mark.parametrize(("rules", "message"), REFUSED.items())
def test_a_faulty_file_is_refused_without_being_quoted(imported, rules, message):
    with pytest.raises(PolicyError, match=message) as caught:
        imported("codex", rules, "a.rules")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("for a in range(1 << 30):\n  for b in range(1 << 30):\n    pass", "needs more than"),
        ('x = ["a" * (1 << 28) + str(n) for n in range(8)]', "needs more than"),
        ("x = " + "[" * 200_000 + "]" * 200_000, "nested too deeply"),
        ('for n in range(10001):\n  prefix_rule(["a"])', "more than 10,000 rules"),
        ('prefix_rule([["a", "b"]] * 40)', "over 10,000 rules"),
    ],
    ids=["time", "memory", "nesting", "calls", "alternatives"],
)
def test_evaluation_is_bounded(imported, monkeypatch, rules, message):
    monkeypatch.setattr(codex_rules, "MAX_SECONDS", 1)
    with pytest.raises(PolicyError, match=message):
        imported("codex", rules, "a.rules")


def test_without_starlark_the_error_names_the_extra(imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlark", None)
    assert imported("codex", "").policy.sandbox == "read-only"
    with pytest.raises(PolicyError, match=r'pip install ".\[codex\]"'):
        imported("codex", RULES, "a.rules")
