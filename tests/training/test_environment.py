import os

import pytest
from network.servers import Server, Site
from support import IS_ROOT
from training.task_folders import scoring, task_folder

from kidglove import Environment, KidgloveError, Policy, SandboxError, Snapshot, Task, TaskError

NOTHING = "echo 0 > /logs/verifier/reward.txt"


def test_a_dockerfile_is_carried_out_once(started, tmp_path):
    dockerfile = """FROM host
ARG WORD=hello
ENV GREETING="$WORD there" TZ=Asia/Tokyo
WORKDIR /app
COPY --chmod=700 tool /usr/local/bin
COPY tool renamed
COPY data/ data/
RUN tool > built; cat /proc/sys/kernel/random/uuid > /tmp/unique; sleep 1000 &
"""
    changes = {"Dockerfile": dockerfile, "tool": '#!/bin/sh\necho "$GREETING $WORD"', ".dockerignore": "**/*.key"}
    changes |= {"data/in/a": "", "data/b.key": ""}
    folder = task_folder(tmp_path, {f"environment/{name}": content for name, content in changes.items()})
    first = started(folder)
    assert first.step("cat built; tool; echo $TZ; pgrep sleep; find $PWD -type f | sort").output.splitlines() == [
        *("hello there hello", "hello there ", "Asia/Tokyo", "/app/built", "/app/data/in/a", "/app/renamed"),
    ]
    unique = first.step("cat /tmp/unique").output
    assert started(folder).step("cat /tmp/unique").output == unique
    (folder / "environment/data/in/a").write_text("changed")
    assert started(folder).step("cat /tmp/unique").output != unique


def test_a_failed_setup_names_the_step_and_is_not_cached(store):
    with pytest.raises(TaskError, match=r"(?s)exit code 3: RUN .*exit 3.*because"):
        Environment(Task("", tests=NOTHING, setup="echo because; exit 3")).reset()
    assert Snapshot.list() == []


def test_hosts_of_the_setup_are_closed_to_the_agent_and_the_grader(started, tmp_path):
    server = Server(Site)
    try:
        fetch = f"curl -sf -o /dev/null {server.url()}"
        network = {"resolve": {"ok.test": "127.0.0.1"}, "private": ["127.0.0.1/32"]}
        task = Task("", setup=fetch, tests=scoring(fetch))
        environment = started(task, Policy(network=network | {"setup": [server.at()]}))
        assert (environment.step(fetch).exit_code, environment.grade().reward) == (22, 0)

        allowing = Policy(network=network | {"allow": [server.at()]})
        settings = {"task.toml": '[agent]\nnetwork_mode = "no-network"', "tests/test.sh": scoring(fetch)}
        environment = started(task_folder(tmp_path, settings), allowing)
        assert (environment.step(fetch).exit_code, environment.grade().reward) == (22, 1)
    finally:
        server.stop()


def test_a_task_gets_no_variable_that_the_policy_does_not_pass(started, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "the-host-secret")
    folder = task_folder(tmp_path, {"task.toml": '[environment.env]\nA = "${KEY:-unset}"'})
    assert started(folder).step("echo $A").output == "unset\n"
    passing = started(folder, Policy(env={"pass": ["KEY"]}))
    assert passing.step("echo $A").output == "the-host-secret\n"
    passing.save(tmp_path / "episode")
    assert "the-host-secret" not in (tmp_path / "episode").read_text()


def test_a_task_with_users_runs_as_them_or_not_at_all(started, tmp_path):
    changes = {
        "environment/Dockerfile": "FROM host\nCOPY --chown=nobody:nogroup a /app/\nWORKDIR /app\nUSER nobody",
        "environment/a": "",
        "tests/test.sh": scoring("grep -qx 42 answer && test $(id -un) = nobody"),
    }
    try:
        environment = started(task_folder(tmp_path, changes))
    except KidgloveError as error:
        assert not IS_ROOT and "only one user" in str(error)
        return
    assert environment.step("id -un; echo >> a && touch /etc/x 2>&-; echo $?").output == "nobody\n1\n"
    environment.solve()
    assert environment.grade().reward == 1


def test_the_shell_lasts_and_a_reset_restores_everything(started):
    environment = started(Task("Look.", tests=NOTHING, files={"a": "one"}))
    environment.step("A=1; rm a; touch /usr/b /tmp/c; cd /etc; sleep 1000 &")
    assert environment.step("echo $A $PWD; pgrep -c sleep").output == "1 /etc\n1\n"
    assert environment.reset() == "Look."
    assert environment.step("echo $A $PWD; pgrep -c sleep; cat a; ls /usr/b /tmp/c 2>&-").output == "/workspace\n0\none"


def test_no_command_ends_the_episode(started):
    environment = started(step_timeout=0.3)
    assert environment.step("a\0b").exit_code == 126
    assert environment.step("sleep 60").limit == "timeout"
    environment._options = environment._options._replace(step_timeout=60)
    assert environment.step("cd /etc; exit 3").exit_code == 3
    assert environment.step("pwd; umask").output == "/etc\n0022\n"
    environment.step("rm -f /usr/bin/bash /bin/bash; exit")
    assert "bash did not start" in environment.step("true").output


def test_budgets_end_an_episode_that_can_still_be_graded(started):
    counted = started(max_steps=2)
    assert [counted.step("true").truncated for _ in range(2)] == [False, True]
    timed = started(time_budget=0.2)
    last = timed.step("sleep 60")
    assert (last.limit, last.truncated) == ("timeout", True)
    for environment in (counted, timed):
        with pytest.raises(SandboxError, match="budget"):
            environment.step("true")
        assert environment.grade().reward == 0


def test_a_fork_takes_files_shell_and_budget_and_then_parts(started, tmp_path):
    parent = started(max_steps=3)
    before = parent.step("echo one > f; A=1; greet() { echo hi; }; mkdir d; cd d; sleep 1000 &")
    with parent.fork() as child:
        seen = child.step("cat ../f; echo $A $PWD; greet; pgrep sleep")
        assert (seen.output, seen.state_hash) == ("one\n1 /workspace/d\nhi\n", before.state_hash)
        assert child.step("echo $$ two > ../f").truncated
        assert parent.step("cat ../f; pgrep -c sleep").output == "one\n1\n"
        parent.step("sh -c 'echo $$'")
        for environment in (parent, child):
            environment.save(tmp_path / "episode")
            assert environment.replay(tmp_path / "episode") is None


def test_misuse_is_named_and_nothing_is_left_open(store, home):
    task = Task("", tests=NOTHING)
    with Environment(task) as environment:
        with pytest.raises(SandboxError, match="reset"):
            environment.step("true")
        with pytest.raises(ValueError, match="seed"):
            environment.reset(-1)
        environment.reset()
        with pytest.raises(TaskError, match="no solution"):
            environment.solve()
        environment.grade()
    assert os.listdir(home / ".local/state/kidglove/run") == []


def test_another_image_can_grade_what_was_made_in_one(started, debian_image, tmp_path):
    changes = {
        "task.toml": 'artifacts = ["/usr/answer"]\n[verifier.environment]\ndocker_image = "host"',
        "environment/Dockerfile": f"FROM {debian_image}\nWORKDIR /usr",
        "tests/test.sh": scoring("python3 -c 1 && grep -qx 42 /usr/answer"),
    }
    environment = started(task_folder(tmp_path, changes))
    assert environment.step("command -v python3").exit_code == 1
    environment.solve()
    assert environment.grade().reward == 1
