from contextlib import ExitStack

import pytest
from support import require

from kidglove import BashTool, Policy, Sandbox


@pytest.fixture
def tool(backend, project):
    """Makes tools, each in a sandbox of its own on `project`. Takes the keys of a policy."""
    require(backend)
    with ExitStack() as stack:

        def make(*, approver=None, timeout=60, max_output=30_000, **keys):
            if keys.get("sandbox") != "danger-full-access":
                keys.setdefault("backend", backend)
            box = stack.enter_context(Sandbox(project, Policy(**keys), approver=approver))
            return stack.enter_context(BashTool(box, timeout=timeout, max_output=max_output))

        yield make


@pytest.fixture
def bash(tool):
    return tool()
