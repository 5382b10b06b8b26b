import ipaddress
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.network import handshakes


@given(st.binary(max_size=255), st.binary())
def test_greeting(methods, rest):
    data = bytes([5, len(methods)]) + methods
    assert handshakes.parse_socks_greeting(data + rest) == (0 in methods, len(data))
    assert all(handshakes.parse_socks_greeting(data[:end]) is None for end in range(len(data)))


@given(st.integers(1, 3), st.binary(max_size=255) | st.ip_addresses(), st.integers(0, 65535), st.binary())
def test_request(command, host, port, rest):
    is_name = isinstance(host, bytes)
    address = bytes([3, len(host)]) + host if is_name else bytes([1 if host.version == 4 else 4]) + host.packed
    data = bytes([5, command, 0]) + address + port.to_bytes(2)
    request, used = handshakes.parse_socks_request(data + rest)
    assert (request.is_connect, request.port, used) == (command == 1, port, len(data))
    assert (request.host.encode("latin-1") if is_name else ipaddress.ip_address(request.host)) == host
    assert all(handshakes.parse_socks_request(data[:end]) is None for end in range(len(data)))


@given(st.sampled_from([b"", b"\5", b"\5\1\0"]), st.binary())
def test_arbitrary_bytes_raise_only_value_error(start, rest):
    for parse in handshakes.parse_socks_greeting, handshakes.parse_socks_request:
        with suppress(ValueError):
            parse(start + rest)


@pytest.mark.parametrize("data", [b"\4", b"\5\1\1\1\0", b"\5\1\0\2\0"])
def test_malformed_requests(data):
    with pytest.raises(ValueError):
        handshakes.parse_socks_request(data)


def test_reply():
    assert handshakes.socks_reply(handshakes.NOT_ALLOWED) == b"\5\2\0\1\0\0\0\0\0\0"
