"""The service's configuration, database and store, with a paused sandbox and a named snapshot."""

import json
import sys

import e2b
import httpx
import pytest
from stored.trees import AFTER, BEFORE, LIST, parsed
from support import eventually

KEY = "e2b_" + "0" * 40
SETUP = {"from-setup": "644 prepared"}


@pytest.fixture
def url(account, tmp_path):
    log = tmp_path / "log"
    argv = [sys.executable, "-m", "kidglove", "serve", "--port", "0", "--config", "service.toml"]
    with log.open("w") as stderr, account.start(*argv, cwd="served", stderr=stderr) as server:
        try:
            eventually(lambda: server.poll() is not None or '"listening"' in log.read_text(), 100)
            assert server.poll() is None, log.read_text()
            yield next(json.loads(line)["url"] for line in log.read_text().splitlines() if '"listening"' in line)
        finally:
            server.terminate()


def test_a_paused_sandbox_and_a_snapshot_come_back_for_their_tenant(account, url):
    client = json.loads((account.home / "served/client.json").read_text())
    options = {"api_url": url, "sandbox_url": url, "domain": "localhost", "api_key": KEY}
    (listed,) = e2b.Sandbox.list(**options).next_items()
    assert (listed.sandbox_id, listed.state, listed.metadata) == (client["id"], "paused", {"job": "42"})
    assert listed.memory_mb == 256

    box = e2b.Sandbox.connect(client["id"], **options)
    assert parsed(box.commands.run(LIST).stdout) == AFTER | SETUP
    assert box.commands.run("echo $STAGE").stdout == "paused\n"
    headers = {"E2b-Sandbox-Id": client["id"], "E2b-Sandbox-Port": "49983", "X-Access-Token": client["token"]}
    assert httpx.get(f"{url}/files?path=edited", headers=headers, trust_env=False).text == "new\n"

    assert parsed(e2b.Sandbox.create("before", **options).commands.run(LIST).stdout) == BEFORE | SETUP
    with pytest.raises(e2b.RateLimitException):  # The tenant may run two.
        e2b.Sandbox.create(**options)
