"""Ports by host name, and a sandbox's own network rules."""

import socket

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException
from service.serving import said, wait_for_port
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from kidglove import KidgloveError, Policy
from kidglove.network.traffic_rules import Refusal, Rules
from kidglove.service.network_rules import narrowing_of, service_deny_rules
from kidglove.service.records import SandboxRecord

# Answers with the request's own bytes, and on a WebSocket with each message in upper case.
MIRROR = r"""
import base64, hashlib, re, socket
for client, _ in iter(socket.create_server(("127.0.0.1", 8000)).accept, None):
    with client, client.makefile("rb") as reader:
        head = b""
        while (line := reader.readline()).strip():
            head += line
        if key := re.search(rb"(?i)sec-websocket-key: (\S+)", head):
            proof = base64.b64encode(hashlib.sha1(key[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
            client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                           b"Sec-WebSocket-Accept: " + proof + b"\r\n\r\n")
            while (start := reader.read(6)) and start[0] != 0x88:
                text = bytes(byte ^ start[2 + at % 4] for at, byte in enumerate(reader.read(start[1] & 127)))
                client.sendall(bytes((start[0], len(text))) + text.upper())
        elif b"/garbage" in head:
            client.sendall(b"nonsense\r\n\r\n")
        elif head:
            size = re.search(rb"content-length: (\d+)", head)
            client.sendall(b"HTTP/1.0 201 Made\r\nX-Mine: 1\r\n\r\n" + head + reader.read(int(size[1]) if size else 0))
"""


def mirroring(**options):
    box = Sandbox.create(**options)
    box.files.write("mirror.py", MIRROR)
    box.commands.run("python3 mirror.py", background=True)
    wait_for_port(box, 8000)
    return box


def fetched(box, host, port, path="/page"):
    """By way of the proxy, even for loopback."""
    return said(box, f"curl -sf -m 20 --noproxy '' http://{host}:{port}{path} || echo refused").strip()


def test_a_port_is_reached_by_its_host_name(sdk):
    box = mirroring(network={"allow_public_traffic": True})
    assert box.get_host(8000) == f"8000-{box.sandbox_id}.localhost:{sdk.port}"
    body = bytes(range(256)) * 8192
    answer = sdk.visit(box, 8000, "PUT", "/health%2F?a=b%20c", {"X-Theirs": "2"}, content=body)
    assert (answer.status_code, answer.headers["x-mine"]) == (201, "1")
    assert answer.content.startswith(f"PUT /health%2F?a=b%20c HTTP/1.1\r\nhost: {box.get_host(8000)}\r\n".encode())
    assert b"x-theirs: 2\r\n" in answer.content and answer.content.endswith(body)
    assert "port is not open" in sdk.visit(box, 8001).text
    assert [sdk.visit(box, 8000, path="/garbage").status_code, sdk.visit(box, 70000).status_code] == [502, 400]


def test_ports_need_their_token_where_there_are_several_tenants(sdk):
    box, other = mirroring(network={"mask_request_host": "localhost:${PORT}"}), Sandbox.create(**sdk.options("rival"))
    for headers in (
        {},
        {"e2b-traffic-access-token": other.traffic_access_token},
        other.connection_config.sandbox_headers,
    ):
        assert sdk.visit(box, 8000, headers=headers).status_code == 403
    answer = sdk.visit(box, 8000, headers={"e2b-traffic-access-token": box.traffic_access_token})
    assert "host: localhost:8000" in answer.text and box.traffic_access_token not in answer.text
    by_header = sdk.request("GET", "/", headers=box.connection_config.sandbox_headers | {"E2b-Sandbox-Port": "8000"})
    assert by_header.status_code == 201 and "access-token" not in by_header.text
    assert said(other, "curl -s --noproxy '*' localhost:8000 || echo refused") == "refused\n"


def test_a_websocket_is_carried(sdk):
    box = mirroring()

    def opened(**headers):
        link = socket.create_connection(("127.0.0.1", sdk.port))
        return connect(f"ws://{box.get_host(8000)}/chat", sock=link, additional_headers=headers)

    with opened(**{"e2b-traffic-access-token": box.traffic_access_token}) as line:
        line.send("text")
        line.send(b"bytes")
        assert [line.recv(30), line.recv(30)] == ["TEXT", b"BYTES"]
    with pytest.raises(InvalidStatus, match="403"), opened():
        pass


def test_a_visitor_is_not_led_out_through_the_sandbox(sdk, origin):
    box = Sandbox.create("online", network={"allow_public_traffic": True})
    assert said(box, f"curl -s localhost:{origin.port}/page") == "from outside"
    proxy = int(said(box, "echo ${HTTP_PROXY##*:}"))
    assert [sdk.visit(box, port, path="/page").status_code for port in (origin.port, proxy)] == [403, 403]


def test_no_sandbox_reaches_the_service(sdk, origin):
    """The template allows the service's port just as it allows the control's."""
    box = Sandbox.create("online", network={"allow_out": [ALL_TRAFFIC]})
    assert sdk.request("GET", "/health").is_success
    for host in ("127.0.0.1", "localhost", "one.test"):
        assert fetched(box, host, origin.port) == "from outside"
        assert fetched(box, host, sdk.port, "/health") == "refused"
    assert said(box, f"curl -sf localhost:{sdk.port}/health || echo refused") == "refused\n"
    assert fetched(Sandbox.create(), "127.0.0.1", sdk.port, "/health") == "refused"


def test_on_a_web_port_only_the_services_addresses_are_denied():
    rules = Rules(
        Policy(network={"allow": ["*"], "private": ["10.0.0.0/8"]}).merge(service_deny_rules("10.0.0.5", 443)).network
    )
    rules.check_address("other.test", 443, "10.0.0.6")
    for address in ("10.0.0.5", "127.0.0.9", "::1", "0.0.0.0"):
        with pytest.raises(Refusal, match=r"network\.deny"):
            rules.check_address("service.test", 443, address)
    with pytest.raises(KidgloveError, match="one address"):
        service_deny_rules("0.0.0.0", 443)


def test_a_request_narrows_the_network_through_pauses_and_forks(sdk, origin):
    def reached(box):
        return [host for host in ("one.test", "two.test") if fetched(box, host, origin.port) == "from outside"]

    assert reached(Sandbox.create("online", allow_internet_access=False)) == []
    box = Sandbox.create("online", network={"allow_out": ["one.test"], "deny_out": [ALL_TRAFFIC]})
    assert reached(box) == ["one.test"]
    box.update_network({"allow_out": ["two.test"]})
    assert reached(box) == ["two.test"]
    box.pause()
    assert reached(box.connect()) == reached(box.fork()[0]) == ["two.test"]
    assert box.get_info().network["allow_out"] == ["two.test"]
    box.update_network({"deny_out": ["127.0.0.0/8"]})
    assert reached(box) == []
    box.update_network({})
    assert reached(box) == ["one.test", "two.test"]


def test_narrowing_closes_open_connections(sdk, origin):
    box = Sandbox.create("online")
    ask = "printf 'GET /page HTTP/1.1\\r\\nHost: localhost:%d\\r\\n\\r\\n'"
    script = f"exec 3<>/dev/tcp/127.0.0.1/{origin.port}; {ask} {origin.port} >&3; cat <&3; echo closed"
    handle = box.commands.run(script, background=True)
    assert "200" in next(iter(handle))[0]
    box.update_network({"allow_internet_access": False})
    assert handle.wait().stdout.endswith("closed\n")


def test_a_request_cannot_widen_the_network(box, origin):
    for widen in (Sandbox.create, box.update_network):
        with pytest.raises(SandboxException, match="cannot widen"):
            widen(network={"allow_out": ["127.0.0.1"]})
    box.update_network({"allow_out": [ALL_TRAFFIC]})
    assert fetched(box, "127.0.0.1", origin.port) == "refused"


def test_allow_out_spares_part_of_a_denied_range():
    rules = Rules(Policy(network={"allow": ["*"]}).network)
    rules.narrowing = narrowing_of(SandboxRecord("", "", "", "", allow_out=["8.8.8.8"], deny_out=["8.8.8.0/24"]))
    for address in ("8.8.8.8", "8.8.9.1"):
        rules.admit(address, 443)
        rules.check_address("name.test", 443, address)
    for check in (lambda: rules.admit("8.8.8.9", 443), lambda: rules.check_address("name.test", 443, "8.8.8.9")):
        with pytest.raises(Refusal, match="own network rules"):
            check()
