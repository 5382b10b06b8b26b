"""Approval, as it reaches a persistent shell."""

import pytest
from support import processes_with

from kidglove import Access, Answer

STATE = "mkdir sub; cd sub; x=1; export y=2; shopt -s extglob\nf() { case f in @(f)) echo f;; esac; }; set -o pipefail"
SHOW = "echo ${PWD##*/} $x $y $(f); false | true"


def answering(choice, asked=None):
    def approver(question):
        if asked is not None:
            asked.append(question)
        return Answer(choice, "use the other one")

    return approver


def test_a_denied_command_is_not_run_and_the_shell_carries_on(tool, project):
    bash = tool(commands={"deny": ["touch *"]})
    bash.run("x=1")
    result = bash.run("x=2; touch made")
    assert result.exit_code == 126 and "was not run" in bash.describe(result)
    assert bash.run("echo $x").stdout == "1\n" and not (project / "made").exists()


def test_an_interruption_before_the_command_starts_keeps_it_from_starting(tool, project):
    bash = tool(approval="on-request", commands={"ask": ["touch *"]}, approver=lambda _: bash.interrupt() or True)
    assert bash.run("touch ran").exit_code == 130 and not (project / "ran").exists()
    bash.interrupt()
    assert bash.run("echo next").stdout == "next\n"


def test_the_model_hears_the_persons_no(tool, outside):
    bash = tool(approval="on-request", approver=answering("no"))
    result = bash.run(f"echo new > {outside}/f", access=Access(write=[str(outside)]))
    assert "use the other one" in bash.describe(result) and (outside / "f").read_text() == "keep"


@pytest.mark.parametrize(
    ("approval", "advice"), [("on-request", "call again with `write`"), ("never", "tell the user")]
)
def test_a_refused_redirection_says_what_to_do_instead(tool, outside, approval, advice):
    bash = tool(approval=approval)
    result = bash.run(f"echo new > {outside}/f")
    assert [(denial.kind, denial.target) for denial in result.denials] == [("write", f"{outside}/f")]
    assert advice in bash.describe(result) and (outside / "f").read_text() == "keep"


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_grant_made_once_serves_one_command_with_the_shells_state(tool, outside):
    bash = tool(approval="on-request", approver=answering("once"))
    bash.run(STATE)
    result = bash.run(f"echo new > {outside}/f; sleep 900.31 & {SHOW}", access=Access(write=[str(outside)]))
    assert (result.exit_code, result.stdout) == (1, "sub 1 2 f\n") and "temporary shell" in result.stderr
    assert bash.run(f"echo again > {outside}/f").exit_code == 1
    assert (outside / "f").read_text() == "new\n" and not processes_with("900.31")


def test_a_lasting_grant_moves_the_shell_and_leaves_its_jobs_running(tool, outside):
    bash = tool(approval="on-request", approver=answering("sandbox"))
    bash.run(f"sleep 900.32 & {STATE}; set -eu")
    assert bash.run(f"echo new > {outside}/f", access=Access(write=[str(outside)])).exit_code == 0
    result = bash.run(f"echo again >> {outside}/f; [[ $- == *e*u* ]] && set +e; {SHOW}")
    assert (result.exit_code, result.stdout, result.stderr) == (1, "sub 1 2 f\n", "")
    assert (outside / "f").read_text() == "new\nagain\n" and processes_with("900.32")
    bash.close()
    assert not processes_with("900.32")


def test_nothing_but_the_folder_follows_a_command_out_of_the_sandbox(tool, project, outside):
    bash = tool(approval="on-request", approver=answering("once"))
    bash.run("mkdir '$(touch made)'; cd ./?\\(*; export y=2; cat() { echo planted; }; export -f cat")
    command = f"cat {outside}/f; echo ${{y-}}; pwd"
    assert bash.run(command).stdout.startswith("planted\n2\n")
    result = bash.run(command, access=Access(unsandboxed=True))
    assert result.stdout == f"keep\n{project}/$(touch made)\n" and not list(project.rglob("made"))
    assert bash.run(f"command cat {outside}/f").exit_code == 1


def test_on_failure_runs_the_command_again_once_access_is_granted(tool, outside):
    asked = []
    bash = tool(approval="on-failure", approver=answering("once", asked))
    bash.run("x=new")
    result = bash.run(f"echo $x > {outside}/f")
    assert (result.exit_code, len(asked)) == (0, 1) and "ran again" in result.stderr
    assert (outside / "f").read_text() == "new\n"


def test_a_second_try_starts_where_the_first_did(tool, project, outside):
    bash = tool(approval="on-failure", approver=answering("sandbox"))
    (project / "sub").mkdir()
    assert bash.run(f"cd sub && pwd > {outside}/f").exit_code == 0
    assert (outside / "f").read_text() == f"{project}/sub\n"


def test_a_relative_path_is_asked_for_from_the_shells_folder(tool, outside):
    asked = []
    bash = tool(approval="on-request", approver=answering("no", asked))
    bash.run("mkdir sub; cd sub; PWD=/elsewhere")
    bash.run("true", access=Access(read=["../../outside"]))
    assert asked[0].grants == (f"--read {outside}",)


def test_without_a_sandbox_the_shell_persists_too(tool):
    bash = tool(sandbox="danger-full-access")
    bash.run("x=1")
    assert bash.run("sleep 900", timeout=0.1).exit_code == 124
    assert bash.run("echo $x").stdout == "1\n"
