import importlib
import json
import os
import signal
import ssl
import sys
from contextlib import ExitStack

import pytest
import trustme
from network.clients import NAMES, SECRET
from network.servers import ParentProxy, Server, Site

from kidglove.core.helpers import Child
from kidglove.network import egress


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def serve():
    """`serve(certificate)` speaks TLS."""
    with ExitStack() as stack:

        def start(certificate=None, handler=Site):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if certificate else None
            if certificate:
                certificate.configure_cert(context)
            server = Server(handler, context)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def plain(serve):
    return serve()


@pytest.fixture
def secure(serve, authority):
    return serve(authority.issue_cert(*NAMES, "far.test", "localhost", "127.0.0.1"))


@pytest.fixture
def audit(home):
    """Returns this test's records of one event. The test fails if the proxy met an exception that it did not expect."""

    def records(event):
        lines = [line for file in home.glob(".local/state/kidglove/logs/*.jsonl") for line in file.open()]
        return [record for record in map(json.loads, lines) if record["event"] == event]

    records.expected_errors = 0
    yield records
    assert len(records("error")) == records.expected_errors, records("error")


@pytest.fixture
def host_variables(authority, tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    trusted = tmp_path_factory.mktemp("trusted") / "ca.pem"
    authority.cert_pem.write_to_path(trusted)
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")


@pytest.fixture
def online(audit, host_variables, sandbox):
    """`online(*allow, **network)`. Every name is pinned to loopback, so only a rule can be what refuses it."""

    def make(*allow, workspace=None, token=None, env=None, **network):
        network = {"allow": list(allow), "resolve": dict.fromkeys(NAMES, "127.0.0.1"), **network}
        return sandbox(workspace, network=network, credentials={"TOKEN": token} if token else {}, env=env or {})

    return make


@pytest.fixture
def parent(serve, secure, host_variables, monkeypatch):
    """The host's own proxy. Through it, `far.test` on any port is the server `secure`."""
    server = serve(handler=ParentProxy)
    server.leads_to = secure.port
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, server.url("127.0.0.1"))
    return server


@pytest.fixture
def own_proxy(monkeypatch):
    """A proxy for this test alone, whose /proc can be read. `own_proxy(MODULE={"TIMEOUT": 1})` sets limits."""
    children = []

    def make(code="", **constants):
        lines = ["import kidglove.core.linux.privileges as m; m.refuse_tracing = int"]
        for name, new in constants.items():
            assert new.keys() <= vars(importlib.import_module(f"kidglove.network.{name}")).keys()
            lines.append(f"import kidglove.network.{name} as m; vars(m).update({new!r})")
        argv, variables = egress.process_command("kidglove.network.proxy")
        at = argv.index("-c") + 1
        argv[at] = "\n".join(["import sys; sys.path += sys.argv[1:]", *lines, code, argv[at]])
        children.append(Child(lambda: (argv, variables)))
        monkeypatch.setattr(egress, "proxy", children[-1])
        return children[-1]

    yield make
    for child in children:
        if child._pid:
            os.kill(child._pid, signal.SIGKILL)
            child._reap()


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_backend"):
        metafunc.parametrize("backend", ["native", "landlock", "container", "gvisor", "microvm"])
