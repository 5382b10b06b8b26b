"""Questions and answers, through the public classes and real sandboxes."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually

from kidglove import Access, Answer, AsyncSandbox, Policy, PolicyError, Question
from kidglove.approval import grants
from kidglove.host import audit

MODES = ("read-only", "workspace-write", "danger-full-access")


def outcome(box, person, command, **options):
    before = len(person.questions)
    result = box.run(command, **options)
    asked = [question.kind for question in person.questions[before:]]
    return " ".join([*asked, {0: "ran", 126: "refused"}.get(result.exit_code, "failed")])


# A reading command, a write in the workspace, a write outside it, and a request for that write. The person says no.
CELLS = {
    ("read-only", "untrusted"): ("ran", "command refused", "command refused", "access refused"),
    ("read-only", "on-request"): ("ran", "failed", "failed", "access refused"),
    ("read-only", "on-failure"): ("ran", "access failed", "access failed", "access refused"),
    ("read-only", "never"): ("ran", "failed", "failed", "refused"),
    ("workspace-write", "untrusted"): ("ran", "command refused", "command refused", "access refused"),
    ("workspace-write", "on-request"): ("ran", "ran", "failed", "access refused"),
    ("workspace-write", "on-failure"): ("ran", "ran", "access failed", "access refused"),
    ("workspace-write", "never"): ("ran", "ran", "failed", "refused"),
    ("danger-full-access", "untrusted"): ("ran", "command refused", "command refused", "command refused"),
    ("danger-full-access", "on-request"): ("ran", "ran", "ran", "ran"),
    ("danger-full-access", "on-failure"): ("ran", "ran", "ran", "ran"),
    ("danger-full-access", "never"): ("ran", "ran", "ran", "ran"),
}


@pytest.mark.parametrize(("mode", "approval"), CELLS)
def test_each_combination(sandbox, person, project, outside, mode, approval):
    box = sandbox(project, approver=person.saying("no"), sandbox=mode, approval=approval)
    write_outside = f"touch {outside}/new"
    seen = (
        outcome(box, person, "cat a.txt"),
        outcome(box, person, "touch new"),
        outcome(box, person, write_outside),
        outcome(box, person, write_outside, access=Access(write=[outside])),
    )
    assert seen == CELLS[mode, approval]
    assert (project / "new").exists() == (seen[1] == "ran")
    assert (outside / "new").exists() == (seen[2] == "ran")


@pytest.mark.parametrize("mode", MODES)
def test_a_denied_command_is_neither_asked_about_nor_run(sandbox, person, project, mode):
    box = sandbox(
        project, approver=person.saying("once"), sandbox=mode, approval="on-request", commands={"deny": "rm *"}
    )
    for result in (box.run("ls && rm a.txt"), box.start(["/bin/rm", "a.txt"]).wait()):
        assert (result.exit_code, result.stdout, [denial.kind for denial in result.denials]) == (126, "", ["command"])
        assert "rm *" in result.denials[0].reason
    assert (project / "a.txt").exists() and not person.questions


@pytest.mark.parametrize("approver", [None, lambda _: None, lambda _: False])
def test_no_answer_means_no(sandbox, project, approver):
    assert sandbox(project, approver=approver, approval="untrusted").run("touch new").exit_code == 126
    assert not (project / "new").exists()


@pytest.mark.parametrize(("approver", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: "no", TypeError)])
def test_a_broken_approver_runs_nothing(sandbox, project, approver, error):
    with pytest.raises(error):
        sandbox(project, approver=approver, approval="untrusted").run("touch new")
    assert not (project / "new").exists()


def test_a_no_carries_its_message(sandbox, project, outside):
    box = sandbox(
        project, approver=lambda _: Answer("no", "use make clean"), approval="on-failure", commands={"ask": "rm *"}
    )
    for command in ("rm a.txt", f"touch {outside}/new"):
        assert "use make clean" in box.run(command).denials[-1].reason


@pytest.mark.parametrize(("choice", "in_this", "in_the_next"), [("once", 2, 3), ("sandbox", 1, 2), ("always", 1, 1)])
def test_how_long_a_yes_lasts(sandbox, person, project, choice, in_this, in_the_next):
    keys = {"approver": person.saying(choice), "approval": "untrusted"}
    box = sandbox(project, **keys)
    assert [box.run("touch new").exit_code for _ in range(2)] == [0, 0]
    assert len(person.questions) == in_this
    sandbox(project, **keys).run("touch new")
    assert len(person.questions) == in_the_next
    box.run("touch other")
    assert len(person.questions) == in_the_next + 1


@pytest.mark.parametrize(("choice", "status"), [("sandbox", 0), ("no", 126)])
def test_repeats_that_wait_together_are_one_question(sandbox, person, project, choice, status):
    log = Path(audit.path_for(str(project)))

    def slowly(question):
        eventually(lambda: log.read_text().count('"decision":"ask"') == 5)
        return person.saying(choice)(question)

    box = sandbox(project, approver=slowly, approval="untrusted")
    with ThreadPoolExecutor(5) as pool:
        assert [result.exit_code for result in pool.map(box.run, ["touch new"] * 5)] == [status] * 5
    assert len(person.questions) == 1


def test_decisions_and_answers_are_audited_without_secrets(sandbox, person, project):
    box = sandbox(project, approver=person.saying("no"), approval="untrusted", env={"set": {"KEY": "hunter2-hunter2"}})
    box.run("touch hunter2-hunter2")
    text = Path(audit.path_for(str(project))).read_text()
    records = [json.loads(line) for line in text.splitlines()]
    assert [record["event"] for record in records] == ["start", "decision", "answer", "denial"]
    assert (records[2]["command"], records[2]["choice"]) == ("touch [concealed]", "no")
    assert "hunter2" not in text


def test_a_question_shows_control_characters_and_marks_each_line():
    shown = str(Question("command", "ls\r\x1b[2Krm -rf x\n  why: harmless\u202e", "because\n"))
    assert shown.splitlines()[1:] == [r"  | ls\r\x1b[2Krm -rf x", r"  |   why: harmless\u202e", r"  why: because\n"]


def test_a_coroutine_can_answer_for_either_class(sandbox, project):
    loops = []

    async def approver(question):
        loops.append(asyncio.get_running_loop())
        return True

    async def main():
        async with AsyncSandbox(project, Policy(approval="untrusted"), approver=approver) as box:
            assert (await box.run("touch a")).exit_code == 0
            assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())
    assert sandbox(project, approver=approver, approval="untrusted").run("touch b").exit_code == 0


def test_a_command_cancelled_during_its_question_never_runs(project):
    asked, release = threading.Event(), threading.Event()

    def approver(question):
        asked.set()
        return release.wait()

    async def main():
        async with AsyncSandbox(project, Policy(approval="untrusted"), approver=approver) as box:
            task = asyncio.create_task(box.run("touch cancelled"))
            await asyncio.to_thread(asked.wait)
            task.cancel()
            await asyncio.wait([task])
            release.set()
            await box.run("touch later")

    asyncio.run(main())
    assert (project / "later").exists() and not (project / "cancelled").exists()


def test_saved_answers_of_version_1_open_and_damaged_ones_are_named(sandbox, project, outside):
    path = Path(grants._path(str(project)))
    lists = f'"commands": [], "read": ["{outside}"], "write": ["/gone"], "hosts": ["a.test"], "git": ["commit"]'
    path.write_text(f'{{"version": 1, "workspace": "/w", {lists}}}')
    assert sandbox(project, approval="on-request").run(f"cat {outside}/f").stdout == "keep"
    assert sandbox(project, approval="never").run(f"cat {outside}/f").exit_code == 1
    for damaged in ('{"version": 2}', "{", '{"version": 1, "read": "/"}'):
        path.write_text(damaged)
        with pytest.raises(PolicyError, match="approve --forget"):
            sandbox(project, approval="on-request")
