from contextlib import ExitStack

import pytest
from support import require

from kidglove import Environment, Task
from kidglove.storage.layers import privileged


@pytest.fixture
def store(host_image, home):
    """Cached setups may hold files that pytest could not remove."""
    require("native")
    yield
    privileged.remove(str(home / ".local/state/kidglove/store"))


@pytest.fixture
def started(store):
    """Makes environments that are reset, and close with the test."""
    with ExitStack() as stack:

        def make(task=None, policy=None, *, seed=0, **options):
            task = task or Task("Do nothing.", tests="echo 0 > /logs/verifier/reward.txt")
            environment = stack.enter_context(Environment(task, policy, **options))
            environment.reset(seed)
            return environment

        yield make
