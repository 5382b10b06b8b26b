"""A token lasts no longer than the key that made it, and a signed link no longer than it says."""

import json
import sqlite3
from contextlib import closing

import pytest
from e2b import Sandbox
from service.serving import key_of

from kidglove.service.tenants import Tenants, hashed
from kidglove.service.tokens import Tokens


def with_keys(*names):
    return f"[tenants.team]\nkeys = {json.dumps([hashed(key_of(name)) for name in names])}"


def status(server, sandbox, token):
    headers = {"E2b-Sandbox-Id": sandbox, "X-Access-Token": token}
    return server.request("GET", "/files?path=/etc/passwd", headers=headers).status_code


@pytest.mark.slow
def test_removing_a_key_ends_its_tokens_and_links_and_no_others(own_server):
    with own_server(with_keys("old", "new")) as server:
        box, older = (Sandbox.create(**server.options("old")) for _ in range(2))
        other = Sandbox.connect(box.sandbox_id, **server.options("new"))
        links = [each.download_url("/etc/passwd").removeprefix(server.url) for each in (box, other)]
        assert [server.request("GET", link).status_code for link in links] == [200, 200]
        server.stop()
    with closing(sqlite3.connect(server.state / "kidglove/service/service.db")) as database, database:
        # as a server wrote it before tokens had keys
        database.execute(
            "UPDATE records SET fields = json_remove(fields, '$.old_keys') WHERE id = ?", [older.sandbox_id]
        )
        tokens = Tokens(database.execute("SELECT secret FROM identity").fetchone()[0], Tenants({}, "any"))
    unmarked = [(each.sandbox_id, tokens.make(each.sandbox_id, "access")) for each in (older, box)]
    with server:
        assert [status(server, *each) for each in unmarked] == [200, 401]
        server.stop()
    with own_server(with_keys("new")) as server:
        assert [status(server, box.sandbox_id, each._envd_access_token) for each in (box, other)] == [401, 200]
        assert [server.request("GET", link).status_code for link in links] == [401, 200]
        assert (
            server.visit(box, 8000, headers={"e2b-traffic-access-token": box.traffic_access_token}).status_code == 403
        )
        assert status(server, *unmarked[0]) == 401


def test_an_expired_link_gives_envds_error(sdk, box):
    link = box.download_url("f", use_signature_expiration=-5)
    assert sdk.follow("GET", link).json() == {"code": 401, "message": "signature is already expired"}
    assert "wrong" in sdk.follow("GET", link.replace("path=f", "path=g")).text
