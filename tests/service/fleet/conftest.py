import re
import shutil
import tarfile
from importlib.util import find_spec

import pytest
from image_fixtures import imported
from service.fleet.lab import Lab
from support import missing, on_host, require


@pytest.fixture(scope="session")
def _lab():
    require("native")
    if not (find_spec("ray") and shutil.which("ip", path="/usr/sbin:/usr/bin:/sbin:/bin")):
        missing("Ray and iproute2")
    with Lab(health_check_period_ms=500) as running:
        yield running


@pytest.fixture
def lab(_lab):
    """Two nodes, with one processor each."""
    _lab.start_worker()
    return _lab


@pytest.fixture(scope="session")
def small(_lab, busybox_archive, tmp_path_factory):
    """The image `small`, which at first only the driver has. A copy of `host` for each node would be slow."""
    path = shutil.copy(busybox_archive, tmp_path_factory.mktemp("small"))
    with tarfile.open(path, "a", dereference=True) as archive:
        for each in ("/bin/bash", *re.findall(r"/\S+", on_host("ldd /bin/bash", "/"))):
            archive.add(each)
    _lab.call(imported, "small", path)
