"""Episodes and a results file."""

import json

import pytest

pytestmark = pytest.mark.slow  # Each makes the image `host`.


def test_episodes_replay_the_same_and_a_changed_one_does_not(account):
    folder = account.home / "training"
    episodes = [f"episodes/{path.name}" for path in folder.glob("episodes/*")]
    assert len(episodes) == 2
    account.kidglove("env", "replay", "steps.jsonl", *episodes, cwd="training")

    (folder / "changed.jsonl").write_text((folder / "steps.jsonl").read_text().replace("mkdir -m 700", "mkdir"))
    said = account.kidglove("env", "replay", "changed.jsonl", cwd="training", status=1)
    assert "/workspace/folder" in said.stdout + said.stderr


def test_a_run_resumes_after_the_results_that_it_has(account):
    results = account.home / "training/results.jsonl"
    before = results.read_text()
    account.kidglove("env", "run", "answer", "--seeds", "3", "--results", "results.jsonl", cwd="training")
    assert results.read_text().startswith(before)
    outcomes = list(map(json.loads, results.read_text().splitlines()))
    assert sorted((each["seed"], each["reward"]) for each in outcomes) == [(0, 1), (1, 1), (2, 1)]
    assert len({each["state_hash"] for each in outcomes}) == 1
