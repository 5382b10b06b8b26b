"""Inspect's own checks of a provider, and a real evaluation."""

import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from inspect_ai import util
from inspect_ai.log import read_eval_log
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from support import require, write

from kidglove import PolicyError
from kidglove.integrations.inspect import KidgloveSandbox
from kidglove.storage.layers.ids import why_one_user

pytestmark = pytest.mark.anyio
NEED_USERS = ("_as_user", "_not_allowed", "_without_permissions")
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", "done")
    else:
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": messages[-1].text})
    output.usage = ModelUsage()  # or a tokenizer would be downloaded
    return output

@scorer(metrics=[accuracy()])
def written():
    async def score(state, target):
        return Score(value=await sandbox().read_file("answer"))
    return score

@task
def greet():
    command = "(cat name; echo $GREETING; cat %s) >> answer"
    return Task(
        dataset=[Sample(command, id=name, files={"name": name + " "}) for name in ("one", "two")],
        solver=[use_tools(bash()), generate()],
        scorer=written(),
        model=get_model("mockllm/model", custom_outputs=reply),
        sandbox=("kidglove", "policy.toml"),
    )
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def sample(config=None):
    require("native")
    environments = await KidgloveSandbox.sample_init("task", config, {})
    try:
        yield environments["default"]
    finally:
        await KidgloveSandbox.sample_cleanup("task", config, environments, False)
        await KidgloveSandbox.task_cleanup("task", config, True)


@pytest.fixture
async def sandbox_env(request, host_image):
    if request.node.originalname.endswith(NEED_USERS) and why_one_user():
        pytest.skip("this user has no subordinate ids")
    async with sample() as environment:
        yield environment


def test_no_check_is_left_out():
    assert len(self_check.__all__) >= 50
    assert set(self_check.__all__) <= set(globals())


async def test_the_default_user_is_not_root_unless_there_is_no_other(sandbox_env):
    name = (await sandbox_env.exec(["whoami"])).stdout
    assert name == ("root\n" if why_one_user() else "inspect\n")
    if why_one_user():
        with pytest.raises(util.SandboxUserUnsupportedError, match="only one user"):
            await sandbox_env.exec(["true"], user="nobody")


async def test_limits_and_a_closed_sandbox_are_told_in_inspects_terms(tmp_path, busybox_image):
    config = write(tmp_path / "kidglove.toml", f'\ufeffimage = "{busybox_image}"\r\n[limits]\r\noutput = "1K"\r\n')
    async with sample(str(config)) as environment:
        assert (await environment.exec(["id", "-u"])).stdout == "0\n"
        assert (await environment.exec(["no-such-program"])).returncode == 127
        with pytest.raises(util.OutputLimitExceededError):
            await environment.exec(["yes"])
    with pytest.raises(util.SandboxUnavailableError):
        await environment.exec(["true"], user="root")


async def test_a_bad_policy_is_refused_by_name(tmp_path):
    with pytest.raises(PolicyError, match="imagee"):
        await KidgloveSandbox.task_init("task", str(write(tmp_path / "kidglove.toml", "imagee = 1")))


def test_an_evaluation_runs_each_sample_in_a_sandbox_of_its_own(tmp_path, outside, host_image):
    require("native")
    write(tmp_path / "greet.py", TASK % (outside / "f"))
    write(tmp_path / "policy.toml", '[env]\nset = { GREETING = "hello" }')
    argv = [sys.executable, "-m", "inspect_ai._cli.main", "eval", "greet.py", "--display=none"]
    done = subprocess.run([*argv, "--model=mockllm/model"], cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    log = read_eval_log(next((tmp_path / "logs").iterdir()))
    assert log.status == "success", log.error
    assert [each.scores["written"].value for each in log.samples] == ["one hello\n", "two hello\n"]
