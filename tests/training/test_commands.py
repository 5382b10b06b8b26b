"""`kidglove env`, and the HumanEval example."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support import kidglove, write
from training.task_folders import scoring, task_folder

from kidglove import KidgloveError, Policy, Task
from kidglove.training.batch import Results
from kidglove.training.jobs import Job, run_job


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_check_passes_a_sound_task_and_names_each_fault(store, tmp_path):
    done = kidglove("env", "check", task_folder(tmp_path / "sound"), cwd=tmp_path)
    assert (done.returncode, done.stdout.count("  ok  "), done.stderr) == (0, 5, "")
    unsteady = "cat /proc/sys/kernel/random/uuid > id"
    task_folder(tmp_path / "bad", {"tests/test.sh": scoring("test ! -e id"), "solution/solve.sh": unsteady})
    task_folder(tmp_path / "a-bad-image", {"task.toml": "environment.docker_image = '!'"})
    done = kidglove("env", "check", "a-bad-image", "bad", cwd=tmp_path)
    assert (done.returncode, [line for line in done.stdout.splitlines() if "FAILED" in line][1:]) == (
        1,
        [
            "  FAILED  doing nothing scores 0: it scores 1",
            "  FAILED  the solution scores 1: it scores 0",
            "  FAILED  two runs agree: step 1: the file /workspace/id differs",
        ],
    )


def test_run_keeps_results_resumes_and_records_episodes_that_replay(store, tmp_path):
    task_folder(tmp_path / "tasks/a")
    task_folder(tmp_path / "tasks/more/b", {"solution/solve.sh": "true"})
    task_folder(tmp_path / "tasks/broken", {"tests/test.sh": "exit 7"})
    task_folder(tmp_path / "tasks/unreadable", {"task.toml": "["})
    arguments = ["env", "run", "tasks", "--results", "results.jsonl", "--episodes", "episodes", "--jobs"]
    done = kidglove(*arguments, 2, cwd=tmp_path)
    results = {result["task"]: result for result in results_in(tmp_path / "results.jsonl")}
    rewards = {name: result["reward"] for name, result in results.items()}
    assert (done.returncode, rewards) == (1, {"a": 1, "b": 0, "broken": None, "unreadable": None})
    assert "mean reward  0.500\nerrors       2" in done.stdout
    assert "broken: the grader wrote neither" in done.stderr and "Warning" not in done.stderr

    with open(tmp_path / "results.jsonl", "a") as file:
        file.write('{"version": 1, "ke')
    task_folder(tmp_path / "tasks/broken")
    task_folder(tmp_path / "tasks/unreadable")
    done = kidglove(*arguments, 1, cwd=tmp_path)
    assert (done.returncode, "4 (2 from an earlier run)" in done.stdout) == (0, True)
    assert [result["task"] for result in results_in(tmp_path / "results.jsonl")[4:]] == ["broken", "unreadable"]

    done = kidglove("env", "replay", results["a"]["episode"], cwd=tmp_path)
    assert (done.returncode, done.stderr, "identical" in done.stdout) == (0, "", True)
    write(tmp_path / "tasks/a/solution/solve.sh", "#!/bin/bash\necho 42 > Answer\n")
    done = kidglove("env", "replay", results["a"]["episode"], cwd=tmp_path)
    assert (done.returncode, "has changed" in done.stderr) == (1, True)
    assert "step 1: the file /solution/solve.sh differs" in done.stdout


def test_run_takes_an_agent_of_the_users(store, tmp_path):
    task_folder(tmp_path / "task")
    write(tmp_path / "mine.py", "def play(env):\n    env.step('echo $((41 + KIDGLOVE_SEED)) > answer')\n")
    kidglove("env", "run", "task", "--agent", "mine:play", "--seeds", 2, "--results", "r", cwd=tmp_path)
    assert {result["seed"]: result["reward"] for result in results_in(tmp_path / "r")} == {0: 0, 1: 1}
    done = kidglove("env", "run", "task", "--agent", "mine:absent", cwd=tmp_path)
    assert (done.returncode, "there is no agent mine:absent" in done.stderr) == (125, True)


def test_an_agent_that_is_async_is_awaited_and_one_that_exits_or_yields_is_an_error(store, tmp_path, monkeypatch):
    agents = "async def waits(env): env.solve()\ndef exits(env): raise SystemExit(3)\ndef yields(env): yield 'ls'\n"
    monkeypatch.syspath_prepend(write(tmp_path / "unusual_agents.py", agents).parent)
    task = Task.load(task_folder(tmp_path / "task"))
    waits, exits, yields = (run_job(Job(task, f"unusual_agents:{name}")) for name in ("waits", "exits", "yields"))
    assert (waits["reward"], exits["reward"], exits["error"], yields["reward"]) == (1, None, "SystemExit: 3", None)


def test_a_run_that_is_terminated_says_how_to_go_on(store, tmp_path):
    write(tmp_path / "ending.py", "import os, time\ndef play(env): os.kill(os.getpid(), 15); time.sleep(60)\n")
    task = task_folder(tmp_path / "task")
    done = kidglove("env", "run", task, "--agent", "ending:play", "--results", "results.jsonl", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, "kidglove: stopped: run the same command to go on\n")


def test_a_job_is_plain_data_and_so_is_its_result(store, tmp_path):
    job = Job(Task.load(task_folder(tmp_path / "task")), policy=Policy(limits={"pids": 99}), keeps_episode=True)
    sent = pickle.dumps(job)
    (tmp_path / "task").rename(tmp_path / "gone")
    outcome = run_job(pickle.loads(sent))
    assert json.loads(json.dumps(outcome)) == outcome
    assert (outcome["key"], outcome["reward"], len(outcome["episode"])) == (job.key, 1, 3)


@pytest.mark.parametrize("content", ["my notes", '{"other": 1}\n', '{"version": 1, "reward": NaN}\n', '{"unfinished'])
def test_another_file_is_not_taken_for_results(tmp_path, content):
    path = write(tmp_path / "file", content)
    with pytest.raises(KidgloveError, match="line 1"):
        Results(str(path))
    assert path.read_text() == content


def test_two_runs_cannot_share_a_results_file(tmp_path):
    first = Results(str(tmp_path / "results"))
    with pytest.raises(KidgloveError, match="another run"):
        Results(str(tmp_path / "results"))
    first.close()


def test_the_humaneval_example_makes_sound_tasks(started, tmp_path):
    problem = {
        "task_id": "Made/0",
        "prompt": 'def twice(x):\n    """It\'s $x * 2."""\n',
        "canonical_solution": "    return x * 2\n",
        "test": "def check(candidate):\n    assert candidate(2) == 4\n",
        "entry_point": "twice",
    }
    example = Path(__file__).parents[2] / "examples/humaneval_tasks.py"
    subprocess.run([sys.executable, example, write(tmp_path / "p.jsonl", json.dumps(problem)), tmp_path], check=True)
    environment = started(tmp_path / "made-0")
    environment.step("echo 'exit()' > solution.py")
    assert environment.grade().reward == 0
    environment.solve()
    assert environment.grade().reward == 1


def test_a_result_is_reused_only_under_the_same_policy(store, tmp_path):
    task_folder(tmp_path / "task")
    policy = (
        "[env.set]\nA = '{}'\n[filesystem]\nhide = ['*.x']\n[network]\ndeny = ['a.test']\n[commands]\ndeny = ['x *']"
    )
    reused = []
    for value in "aab":
        write(tmp_path / "p.toml", policy.format(value))
        done = kidglove("env", "run", "task", "--results", "r", "--policy", "p.toml", cwd=tmp_path)
        reused.append((done.stderr, "earlier run" in done.stdout))
    assert reused == [("", False), ("", True), ("", False)]
