"""A prepared microvm back end for each test's home. The kernel and the boot snapshots are made once, in the cache."""

import fcntl
import os
import re
from pathlib import Path

import pytest
from image_fixtures import _cache
from support import kidglove, missing

from kidglove.backends.microvm import store
from kidglove.backends.microvm.backend import MicroVM
from kidglove.policy.places import state_folder

RUNS_ALL = os.environ.get("KIDGLOVE_TEST_MICROVM") == "all"
# An emulated VM takes about a second for each test, so an ordinary run has it take only these of the conformance suite.
_CORE = re.compile("|".join(("CORE",)))


def is_in_this_run(item):
    return RUNS_ALL or _CORE.search(item.name) is not None


@pytest.fixture
def prepared_vm(home):
    if reason := MicroVM().why_not_installed():
        missing(f"microvm: {reason}")
    for name in ("vm", "guests"):
        (_cache() / name).mkdir(exist_ok=True)
        if not (link := Path(state_folder(), name)).exists():
            link.symlink_to(_cache() / name)
    with open(_cache() / "vm.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not store.kernel():
            done = kidglove("vm", "prepare", cwd=home)
            if done.returncode:
                missing(f"microvm: {done.stderr}")
