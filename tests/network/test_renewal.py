"""A credential whose value expires."""

import time

from network.servers import Site
from personal.accounts import web_token
from support import write


class Strict(Site):
    def serve(self):
        seen = self.note()
        is_valid = seen.headers["authorization"] == f"Bearer {self.server.login}"
        self.answer(b"hello " + seen.body if is_valid else b"expired", 200 if is_valid else 401)

    do_GET = do_POST = serve


def fetching(online, server, source):
    command = f"echo >> '{source}.runs'; cat '{source}'"
    box = online(server.at("127.0.0.1"), token={"hosts": [server.at("127.0.0.1")], "from_command": command})
    return lambda: box.run(f'curl -s -d body -H "Authorization: Bearer $TOKEN" {server.url("127.0.0.1")}').stdout


def test_a_refused_value_is_fetched_again_and_the_request_repeated(online, serve, tmp_path, audit):
    server, source = serve(handler=Strict), write(tmp_path / "token", "first-value")
    server.login = "first-value"
    fetch = fetching(online, server, source)
    assert fetch() == "hello body"
    server.login = "second-value"
    source.write_text(server.login)
    assert fetch() == "hello body" and [each["credential"] for each in audit("renewed")] == ["TOKEN"]
    server.login = "one that it never gets"
    assert [fetch(), fetch()] == ["expired"] * 2
    assert (tmp_path / "token.runs").read_text() in ("\n\n", "\n\n\n")  # A loop cannot keep the command running.


def test_a_token_that_says_that_it_has_expired_is_never_sent(online, serve, tmp_path):
    server, source = serve(handler=Strict), write(tmp_path / "token", web_token("old", exp=time.time()))
    fetch = fetching(online, server, source)
    server.login = web_token("new", exp=time.time() + 3600)
    source.write_text(server.login)
    assert fetch() == "hello body" and len(server.seen) == 1
