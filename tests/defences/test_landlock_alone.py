"""What only Landlock refuses on `native`, since a read-only mount lets it through."""

import socket

import pytest
from support import unsandboxed

from kidglove.core.linux import landlock


def test_a_socket_that_no_scan_has_seen_is_out_of_reach(sandbox, project, monkeypatch):
    if landlock.abi() < landlock.ABI_SOCKETS:
        pytest.skip("this kernel's Landlock does not govern sockets")
    shared = project.parent / "shared"
    (shared / "node_modules").mkdir(parents=True)
    monkeypatch.chdir(shared)  # keeps the socket's path short
    script = """python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("node_modules/s")'"""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("node_modules/s")
        server.listen()
        assert "PermissionError" in sandbox(project, filesystem={"read": [shared]}).run(script, cwd=shared).stderr
        assert unsandboxed(script, shared).returncode == 0
