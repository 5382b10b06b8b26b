import os
import subprocess

import pytest
from support import missing

from kidglove.policy.paths import state_folder
from kidglove.storage.layers import privileged
from kidglove.storage.layers.snapshots import Source, take


@pytest.fixture(autouse=True)
def _user_namespaces(tmp_path, home):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        missing("user namespaces")
    yield
    for folder in (tmp_path, home):  # They may hold more than pytest can remove.
        privileged.remove(str(folder))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def snap():
    """`snap(folder, parent)` takes a snapshot with that folder as its part "tmp"."""

    def snap(folder, parent=None, *, name=None, workspace=None, image=None, **options):
        descriptor = os.open(folder, os.O_PATH)
        try:
            return take({"tmp": Source(descriptor, **options)}, parent, workspace=workspace, image=image, name=name)
        finally:
            os.close(descriptor)

    return snap


@pytest.fixture
def stored():
    """The number of snapshots and layers on disk."""
    return lambda: tuple(len(os.listdir(state_folder("store", "2", kind))) for kind in ("snapshots", "layers"))
