import json
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import missing

from kidglove.network import resolver

HEADER = b"\x12\x34\1\0\0\1\0\0\0\0\0\0"
LABELS = st.lists(st.binary(min_size=1, max_size=63).filter(lambda label: b"." not in label), max_size=3)
CLIENT = """
const resolver = new (require("dns").promises.Resolver)();
resolver.setServers([process.argv[1]]);
const lookups = [resolver.resolve4("ok.test", {ttl: true}), resolver.resolve6("ok.test"), resolver.resolve4("no.test")];
Promise.all(lookups.map(each => each.catch(error => error.code))).then(all => console.log(JSON.stringify(all)));
"""


def question(labels, kind=1):
    return b"".join(bytes([len(label)]) + label for label in labels) + bytes([0, 0, kind, 0, 1])


@given(LABELS, st.sampled_from([1, 16, 28]), st.binary())
def test_round_trip(labels, kind, extra):
    asked = question(labels, kind)
    query = resolver.parse_query(HEADER + asked + extra)
    assert query.name.encode("latin-1") == b".".join(labels)
    assert (query.wants_ipv4, query.wants_address) == (kind == 1, kind != 16)
    assert resolver.answer(query, None) == b"\x12\x34\x81\x80" + HEADER[4:] + asked
    assert resolver.no_such_name(query) == b"\x12\x34\x81\x83" + HEADER[4:] + asked
    for end in range(len(HEADER + asked)):
        with pytest.raises(ValueError):
            resolver.parse_query((HEADER + asked)[:end])


@pytest.mark.parametrize("asked", [question([b"ok.test"]), question([b"a" * 63] * 4), b"\xc0\x0c\0\1\0\1"])
def test_malformed_names(asked):
    with pytest.raises(ValueError):
        resolver.parse_query(HEADER + asked)


@given(st.sampled_from([b"", HEADER]), st.binary())
def test_arbitrary_bytes_raise_only_value_error(start, rest):
    with suppress(ValueError):
        resolver.answer(resolver.parse_query(start + rest), "127.0.0.2")


def test_a_real_resolver_understands_the_replies():
    if not shutil.which("node"):
        missing("node is not installed")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(20)
        command = ["node", "-e", CLIENT, f"127.0.0.1:{server.getsockname()[1]}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            for _ in range(3):
                data, peer = server.recvfrom(512)
                query = resolver.parse_query(data)
                known = query.name.lower() == "ok.test"
                server.sendto(resolver.answer(query, "127.0.0.2") if known else resolver.no_such_name(query), peer)
            assert json.load(client.stdout) == [[{"address": "127.0.0.2", "ttl": 0}], "ENODATA", "ENOTFOUND"]
