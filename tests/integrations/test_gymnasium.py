import warnings

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from support import require

from kidglove import Task

NAME = "kidglove.integrations.gymnasium:kidglove/Task-v0"
TASK = Task("Write é.", tests="grep -cx é answer > /logs/verifier/reward.txt", files={"answer": ""})


@pytest.fixture(autouse=True)
def image(host_image):
    require("native")


def test_gymnasiums_own_checks_pass_without_a_warning():
    with gymnasium.make(NAME, task=TASK) as env, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_env(env.unwrapped)


def test_a_spent_budget_truncates_and_is_graded():
    with gymnasium.make(NAME, task=TASK, max_steps=1) as env:
        assert env.reset(seed=1) == ("Write é.", {})
        assert env.step("echo é | tee answer")[:4] == ("é\n", 1, False, True)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_it_works_in_a_vector(mode):
    envs = gymnasium.make_vec(NAME, num_envs=2, vectorization_mode=mode, task=TASK)
    try:
        assert envs.reset(seed=5)[0] == ("Write é.",) * 2
        assert envs.step(("echo é | tee answer", "echo $KIDGLOVE_SEED"))[0] == ("é\n", "6\n")
        _, rewards, terminated, _, _ = envs.step(("submit", "submit"))
        assert (list(rewards), list(terminated)) == ([1, 0], [True, True])
        assert envs.step(("", ""))[0] == ("Write é.",) * 2
    finally:
        envs.close()
