import gc
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings
from support import make_repository, require, write

from kidglove import Answer, Policy, Sandbox
from kidglove.backends import registry

pytest_plugins = ["engine_fixtures", "image_fixtures", "tiers", "vm_fixtures"]

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # The SDKs that the tests import would be walked again at every full collection.


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test touches the real home."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    # A version manager's shims would look for their settings in the new home.
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    for name in list(os.environ):
        if name.startswith(("XDG_", "GIT_")):
            monkeypatch.delenv(name)
    return folder


@pytest.fixture
def project(tmp_path):
    """A git repository with one commit, under a name that trips careless quoting."""
    return make_repository(tmp_path / "my projé")


@pytest.fixture
def outside(tmp_path):
    """A folder beside the project, with a file `f` that says "keep"."""
    return write(tmp_path / "outside" / "f", "keep").parent


@pytest.fixture
def backend():
    """The conformance suite overrides this with each back end in turn."""
    return registry.default()


@pytest.fixture
def sandbox(backend):
    """Makes sandboxes that close with the test: `sandbox(workspace, limits={...})` takes the keys of a policy."""
    require(backend)
    with ExitStack() as stack:

        def make(workspace=None, *, keep_home=False, approver=None, **keys):
            if keys.get("sandbox") != "danger-full-access":
                keys.setdefault("backend", backend)
            return stack.enter_context(Sandbox(workspace, Policy(**keys), keep_home=keep_home, approver=approver))

        yield make


@pytest.fixture
def review(backend):
    """As `sandbox`, in review mode."""
    require(backend)
    with ExitStack() as stack:
        yield lambda folder, approver=None, **keys: stack.enter_context(
            Sandbox(folder, Policy(**{"backend": backend} | keys), review=True, approver=approver)
        )


class Person:
    def __init__(self):
        self.questions = []

    def saying(self, choice):
        def approver(question):
            self.questions.append(question)
            return Answer(choice)

        return approver


@pytest.fixture
def person():
    """`person.saying("once")` is an approver, and `person.questions` is what it was asked."""
    return Person()
