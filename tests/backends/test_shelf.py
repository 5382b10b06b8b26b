"""The guest's payload follows all that it was made from, and outdated ones are cleared away."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import kidglove, write

from kidglove.backends.nested import payload, shelf

HOLD = "import sys; from kidglove.backends.nested import shelf; shelf.hold(sys.argv[1]); print(flush=True); input()"


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return write(tmp_path / "library", "first")


def made_from(library):
    return Path(shelf.add("family", [str(library)], lambda folder: write(Path(folder, "copy"), "x"), "facts"))


def test_every_library_that_was_copied_is_followed():
    made = payload.payload()
    followed = json.loads(Path(f"{made.folder}.json").read_text())[0]
    names = {os.path.basename(path) for path in followed}
    assert set(os.listdir(made.folder)) - names <= {"python", "modules.zip", "modules.marshal"}
    assert os.path.realpath(sys.executable) in followed
    assert "mux.py" in names


def test_an_upgrade_replaces_it(library):
    old = made_from(library)
    assert shelf.find("family") == (str(old), "facts")
    library.write_text("upgraded")
    assert shelf.find("family") is None
    assert made_from(library).exists()
    assert not old.exists()


@pytest.mark.parametrize("listing", ["", "[]", "7", "[7, 7]"])
def test_a_damaged_listing_is_made_again(library, listing):
    Path(f"{made_from(library)}.json").write_text(listing)
    assert shelf.find("family") is None
    assert str(made_from(library)) == shelf.find("family")[0]


def test_gc_removes_only_what_is_outdated_and_unused(library, tmp_path):
    old = made_from(library)
    with subprocess.Popen([sys.executable, "-c", HOLD, old], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        library.unlink()
        current = made_from(write(tmp_path / "another", "second"))
        assert shelf.collect() == 0
        assert (old / "copy").exists()
        owner.kill()
    assert "outdated guests: 1" in kidglove("gc", cwd=tmp_path).stderr
    assert sorted(os.listdir(old.parent)) == [current.name, f"{current.name}.json"]
