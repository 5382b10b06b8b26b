"""The pytest plugin of `make test-kernel`."""

import os

import pytest

from kidglove.backends import launch


def pytest_collection_modifyitems(items):
    """Leaves `-k` to the caller."""
    items[:] = [item for item in items if _variant(item) == os.environ["KERNEL_BACKEND"]]


def _variant(item):
    return item.callspec.params.get("backend", "native") if hasattr(item, "callspec") else "native"


def pytest_runtest_logreport(report):
    """The summary can be many minutes away."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(scope="session", autouse=True)
def _on_cgroup_v2():
    """Without cgroups the limits' tests would pass on the fallback. Asked last, so that a sandbox asks first."""
    yield
    assert {name: group.version for name, group in launch.cgroups().items()} == {"cpu": 2, "memory": 2, "pids": 2}
