"""A monitor that is started only to make a user namespace."""

import os
from pathlib import Path

from kidglove.storage.layers import ids


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


def test_it_has_gone_by_the_time_the_namespace_is_returned():
    """It would keep a delegated cgroup from being made ready, and limits would fall back to the watchdog."""
    before = children()
    namespace = ids.own_namespace()
    assert children() <= before
    assert os.readlink(f"/proc/self/fd/{namespace}") != os.readlink("/proc/self/ns/user")
    os.close(namespace)
