"""Each process is killed at random moments of real work. KIDGLOVE_FAULT_SEED and KIDGLOVE_FAULT_KILLS try others."""

import os
import random
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from faults import census
from support import eventually, require

from kidglove import Snapshot

SEED = os.environ.get("KIDGLOVE_FAULT_SEED", "1")
KILLS = int(os.environ.get("KIDGLOVE_FAULT_KILLS", "2"))  # of each kind of process
VICTIMS = {"native": ["monitor", "init", "proxy"], "container": ["shim"]}


def stored_in(said):
    return [line.split()[1] for line in said.splitlines() if line.startswith("stored ")]


def until_ready(owner):
    said = ""
    while not said.endswith("ready\n"):
        line = owner.stdout.readline()
        assert line, said
        said += line
    return said


def helpers_of(owner):
    tree, found = census.family_tree(), {"proxy": [], "monitor": []}
    for pid in tree.get(owner, ()):
        with suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_text()
            found["proxy"] += [pid] * ("network.proxy" in command)
            found["monitor"] += [pid] * ("kidglove-core" in command)
    found["init"] = found["shim"] = [pid for monitor in found["monitor"] for pid in tree.get(monitor, ())]
    return found


@pytest.mark.parametrize("backend", VICTIMS)
def test_an_owner_outlasts_the_death_of_any_helper(stage, backend):
    require(backend)
    moments = random.Random(f"{SEED} {backend}")
    victims = VICTIMS[backend] * KILLS
    moments.shuffle(victims)
    owner = stage.start("busy_owner", backend)
    said = until_ready(owner)

    def strike(victim):
        candidates = helpers_of(owner.pid)[victim]
        return owner.poll() is not None or (candidates and stage.kill(moments.choice(candidates)))

    for victim in victims:
        time.sleep(moments.uniform(0, 0.2))
        eventually(partial(strike, victim), timeout=60)
    said += owner.communicate(timeout=100)[0]
    assert owner.returncode == 0, said
    stage.assert_all_is_well()
    stage.scene.assert_stored(stored_in(said))


def test_a_killed_owner_leaves_what_it_stored_and_nothing_else(stage):
    moments, said = random.Random(f"{SEED} owner"), ""
    for _ in range(KILLS):
        owner = stage.start("busy_owner")
        said += until_ready(owner)
        time.sleep(moments.uniform(0, 0.25))
        assert stage.kill(owner.pid)
        said += owner.communicate(timeout=60)[0]
        assert owner.returncode == -9, said
    stage.assert_all_is_well()
    # One that was stored but not yet acknowledged must be whole too.
    names = {snapshot.name for snapshot in Snapshot.list()}
    assert names >= set(stored_in(said))
    stage.scene.assert_stored(names)
