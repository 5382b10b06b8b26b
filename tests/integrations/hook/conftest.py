import pytest
from support import require

from kidglove.sandbox.named import directory
from kidglove.sandbox.named.handle import NamedHandle


@pytest.fixture
def conversations(home):
    """Ends the sandboxes that a hook has started."""
    require()
    yield
    for name in directory.names():
        if box := NamedHandle.find(name):
            box.stop()
            box.close()
