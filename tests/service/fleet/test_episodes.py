import json
import os
import subprocess

import pytest
from service.fleet.lab import CLUSTER
from support import KIDGLOVE, eventually, write
from training.task_folders import scoring, task_folder

pytestmark = pytest.mark.timeout(400)  # Ray is slow to start on a busy machine.
FROM_SMALL = {"environment/Dockerfile": "FROM small\n"}
# It runs in Ray's worker. On the node `worker` it stops half-way through, so that the kill finds it there.
AGENT = """
import pathlib, socket, time

def play(environment):
    environment.step("echo 42 > answer")
    with open({log!r}, "a") as log:
        print(socket.gethostname(), environment.task.name, file=log)
    while socket.gethostname() == "worker" or "worker" not in pathlib.Path({log!r}).read_text():
        time.sleep(0.1)
"""


def env_run(lab, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lab.popen(*KIDGLOVE, "env", "run", "--cluster", CLUSTER, *arguments, **pipes)


def test_an_episodes_image_is_sent_only_to_the_node_that_can_run_it(lab, tmp_path, small):
    task = task_folder(
        tmp_path / "task", FROM_SMALL | {"tests/test.sh": "#!/bin/bash\n" + scoring("test -e /home/app")}
    )
    policy = write(tmp_path / "policy.toml", 'env.pass = ["RAY_ONLY_ON_HEAD"]')

    def copies():
        return [len(list(lab.state(name).glob("images/*/*/images/*/0/bin/bash"))) for name in ("head", "worker")]

    before = copies()
    with env_run(lab, task, "--policy", policy, "--episodes", tmp_path / "episodes") as run:
        summary, errors = run.communicate()
    assert "scored 1     1\n" in summary, errors
    assert len(os.listdir(tmp_path / "episodes")) == 1
    assert copies() == [before[0], 1]


def test_what_no_node_can_run_is_refused(lab, tmp_path):
    policy = write(tmp_path / "policy.toml", 'backend = "container:absent"')
    with env_run(lab, task_folder(tmp_path / "task"), "--policy", policy) as run:
        errors = run.communicate()[1]
    assert run.returncode == 125 and "no node of the cluster can run this: install absent" in errors


def test_episodes_on_a_killed_node_are_run_again_and_counted_once(lab, tmp_path, small):
    names = [f"task-{number}" for number in range(5)]
    for name in names:
        task_folder(tmp_path / "tasks" / name, FROM_SMALL)
    log, results = write(tmp_path / "log", ""), tmp_path / "results.jsonl"
    write(lab.folder / "driver/stalling.py", AGENT.format(log=str(log)))
    with env_run(lab, tmp_path / "tasks", "--agent", "stalling:play", "--results", results) as run:
        try:
            eventually(lambda: "worker" in log.read_text() or run.poll() is not None, 90)
            lab.kill_worker()
            summary, errors = run.communicate(timeout=90)
        finally:
            run.kill()
    assert (run.returncode, errors) == (0, "") and "scored 1     5\n" in summary
    outcomes = list(map(json.loads, results.read_text().splitlines()))
    assert sorted(outcome["task"] for outcome in outcomes) == names
    attempts = [line.split() for line in log.read_text().splitlines()]
    assert sorted(name for node, name in attempts if node == "head") == names and len(attempts) == 6
