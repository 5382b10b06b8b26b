"""What is remembered of a workspace between runs never hides a change."""

import os
import time

import pytest
from support import fails_inside, on_host, write

from kidglove.policy.paths import state_folder


@pytest.fixture
def cached(review, project):
    for number in range(30):
        write(project / f"d{number}/sub/plain", "A=secret\n")
    write(project / "d0/sub/.env", "A=secret\n")
    time.sleep(0.06)  # A folder that has only just changed is not trusted to the cache.
    review(project).close()
    assert os.listdir(state_folder("index"))
    return project


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("cp d1/sub/plain d1/sub/.env", "d1/sub/.env"),
        ("mv d1/sub/plain d1/sub/.env; touch -r d2/sub d1/sub", "d1/sub/.env"),
        ("mv d0 t; mv d1 d0; mv t d1", "d1/sub/.env"),
        ("mkdir -p d1/sub/x/y; cp d0/sub/.env d1/sub/x/y", "d1/sub/x/y/.env"),
        ("for f in ~/.local/state/kidglove/index/*; do echo junk > $f; done", "d0/sub/.env"),
    ],
)
def test_a_change_between_runs_is_noticed(review, cached, change, path):
    assert on_host(f"{change}; cat {path}", cached) == "A=secret\n"
    assert review(cached).run(["cat", path]).stdout == "A=\n"


def test_a_new_pattern_applies_to_a_cached_workspace(review, cached):
    box = review(cached, filesystem={"hide": ["**/plain"]})
    assert "Permission denied" in fails_inside(box, "cat d5/sub/plain").stderr
