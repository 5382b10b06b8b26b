"""A snapshot whose memory cannot be restored gives its files, and says that it gives no more."""

import json
import os
import warnings

import pytest
from support import require, write

from kidglove import Pool, Sandbox
from kidglove.storage.layers import snapshots


@pytest.fixture
def plain():
    require("native")
    with Sandbox() as box:
        box.write_file("kept", "yes")
        return box.snapshot()


@pytest.fixture
def foreign(plain, tmp_path):
    """With memory of a kind that no back end has now."""
    folder = os.open(write(tmp_path / "memory/state", "saved").parent, os.O_PATH)
    try:
        return snapshots.take({"memory-earlier": snapshots.Source(folder)}, plain, workspace=None, image=None)
    finally:
        os.close(folder)


def test_a_start_and_a_reset_warn_and_are_logged(plain, foreign, home):
    with pytest.warns(RuntimeWarning, match="memory cannot be restored") as caught:
        box = Sandbox(snapshot=foreign)
        box.reset()
    with box, warnings.catch_warnings(action="error"):
        assert [each.filename for each in caught] == [__file__] * 2
        assert box.read_file("kept") == b"yes"
        box.fork().close()
        box.reset(plain)
    records = [json.loads(line) for log in home.rglob("throwaway.jsonl") for line in log.read_text().splitlines()]
    assert [each["snapshot"] for each in records if each["event"] == "memory_lost"] == [foreign.id] * 2


def test_a_pool_warns_too(foreign):
    with pytest.warns(RuntimeWarning, match="memory cannot be restored"):
        Pool(snapshot=foreign, size=1).close()


def test_a_caller_can_make_it_an_error(foreign):
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="take a new snapshot"):
        Sandbox(snapshot=foreign)
