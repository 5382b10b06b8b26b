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


def until_ready(client):
    said = ""
    while not said.endswith("ready\n"):
        line = client.stdout.readline()
        assert line, said
        said += line
    return said


def helpers_of(client):
    tree, found = census.family_tree(), {"proxy": [], "monitor": []}
    for pid in tree.get(client, ()):
        with suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_text()
            found["proxy"] += [pid] * ("network.proxy" in command)
            found["monitor"] += [pid] * ("kidglove-core" in command)
    found["init"] = found["shim"] = [pid for monitor in found["monitor"] for pid in tree.get(monitor, ())]
    return found


@pytest.mark.parametrize("backend", VICTIMS)
def test_a_client_outlasts_the_death_of_any_helper(harness, backend):
    require(backend)
    moments = random.Random(f"{SEED} {backend}")
    victims = VICTIMS[backend] * KILLS
    moments.shuffle(victims)
    client = harness.start("busy_client", backend)
    said = until_ready(client)

    def strike(victim):
        candidates = helpers_of(client.pid)[victim]
        return client.poll() is not None or (candidates and harness.kill(moments.choice(candidates)))

    for victim in victims:
        time.sleep(moments.uniform(0, 0.2))
        eventually(partial(strike, victim), timeout=60)
    said += client.communicate(timeout=100)[0]
    assert client.returncode == 0, said
    harness.assert_all_is_well()
    harness.scene.assert_stored(stored_in(said))


def test_a_killed_client_leaves_what_it_stored_and_nothing_else(harness):
    moments, said = random.Random(f"{SEED} client"), ""
    for _ in range(KILLS):
        client = harness.start("busy_client")
        said += until_ready(client)
        time.sleep(moments.uniform(0, 0.25))
        assert harness.kill(client.pid)
        said += client.communicate(timeout=60)[0]
        assert client.returncode == -9, said
    harness.assert_all_is_well()
    # One that was stored but not yet acknowledged must be whole too.
    names = {snapshot.name for snapshot in Snapshot.list()}
    assert names >= set(stored_in(said))
    harness.scene.assert_stored(names)
