from contextlib import ExitStack

import pytest
from storage.images.registries import running_registry, serving

from kidglove.storage.layers import privileged


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda handle, tls=None: stack.enter_context(serving(handle, tls))


@pytest.fixture(autouse=True)
def state(home, monkeypatch):
    """The test's store. It may hold files of subordinate ids, which pytest could not remove."""
    for name in ("DOCKER_CONFIG", "SSL_CERT_FILE", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    folder = home / ".local/state/kidglove"
    yield folder
    privileged.remove(str(folder))
