"""Counting what a client could leak."""

import gc
import os
from contextlib import suppress
from pathlib import Path

from support import eventually

from kidglove.backends import launch
from kidglove.policy.paths import state_folder


def family_tree():
    """The living children of every process."""
    children = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    return children


def descendants(pid, tree=None):
    tree = tree or family_tree()
    return [each for child in tree.get(pid, ()) for each in (child, *descendants(child, tree))]


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def await_descriptors(most):
    try:
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= most or descriptors() <= most)
    except AssertionError:
        held = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        raise AssertionError(f"more than {most} descriptors stay open: {held}") from None


def cgroups_of(client):
    return [group for parent in launch.cgroups().values() for group in Path(parent.path).glob(f"kidglove-{client}-*")]


def sessions():
    return os.listdir(state_folder("run"))


def mounts_within(folder):
    return [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(folder) in line]
