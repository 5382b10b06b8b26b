import shutil
from importlib.util import find_spec

import pytest
from fleet.lab import Lab
from support import missing, require


@pytest.fixture(scope="session")
def _lab():
    require("native")
    if not (find_spec("ray") and shutil.which("ip", path="/usr/sbin:/usr/bin:/sbin:/bin")):
        missing("Ray and iproute2")
    with Lab(health_check_initial_delay_ms=0, health_check_period_ms=300) as running:
        yield running


@pytest.fixture
def lab(_lab):
    """Two nodes, with one processor each."""
    _lab.start_worker()
    return _lab
