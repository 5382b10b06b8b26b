"""A real SDK server outside, and real clients inside."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from support import IS_ROOT, attempted, eventually, processes_with, require

from kidglove import Policy, PolicyError
from kidglove.host import audit
from kidglove.network.broker.broker import Broker
from kidglove.network.broker.endpoint import user_of

KEY = 'tk_"pa/ss"+0123456789'
TRACKER = str(Path(__file__).with_name("tracker.py"))
AGENT = """
import asyncio, json, os
from mcp import Client, MCPError

async def attempt(call):
    try:
        return (await call).model_dump(mode="json", exclude_none=True)
    except MCPError as error:
        return {"refused": error.message, "data": error.data}

async def look(mode):
    async with Client(os.environ["KIDGLOVE_MCP_MY_TRACKER"], mode=mode) as client:
        return {
            "version": client.protocol_version,
            "instructions": client.instructions,
            "tools": await attempt(client.list_tools()),
            "resource": await attempt(client.read_resource("tracker://key")),
            "prompt": await attempt(client.get_prompt("triage")),
            **{name: await attempt(client.call_tool(name, {"number": 4711})) for name in ("get_issue", "delete_issue")},
            **{
                name: await attempt(client.call_tool(name))
                for name in ("list_settings", "list_failures", "list_wishes", "list_/../delete_issue")
            },
        }

print(json.dumps([asyncio.run(look(mode)) for mode in ("auto", "legacy")]))
"""


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TRACKER_KEY", KEY)


def tracker(folder, *tools):
    return {"my-tracker": {"command": [sys.executable, TRACKER, str(folder)], "env": ["TRACKER_KEY"], "tools": tools}}


def brokered(folder, servers):
    return closing(Broker(Policy(mcp=servers).mcp, audit.Log(str(folder / "log"), "box"), []))


def url_of(broker):
    return broker.policy_layer().env.set[0][1]


def request(tool, **arguments):
    params = {"name": tool, "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def post(url, body):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, body.encode(), headers), timeout=60) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code


def curl(url, body):
    headers = ["-H", "Content-Type: application/json", "-H", "Accept: application/json, text/event-stream"]
    return ["curl", "-qsS", "--noproxy", "*", *headers, "-d", body, url]


def tool_records(path):
    return [record for record in map(json.loads, Path(path).read_text().splitlines()) if record["event"] == "tool"]


def test_an_agent_inside_reaches_only_listed_tools_and_never_the_key(sandbox, project, outside, monkeypatch):
    monkeypatch.setenv("OTHER_SECRET", "not for the server")
    monkeypatch.setenv("PATH", f"{project}/bin:.:/usr/bin:/bin")
    readable = {"read": [sys.prefix, sys.base_prefix]}
    box = sandbox(project, mcp=tracker(outside, "get_issue", "list_*"), filesystem=readable)
    result = box.run([sys.executable, "-c", AGENT])
    assert result.exit_code == 0, result.stderr
    modern, legacy = json.loads(result.stdout)
    assert modern["version"] > legacy["version"]
    for seen in modern, legacy:
        names = {tool["name"] for tool in seen["tools"]["tools"]}
        assert names == {"get_issue", "list_settings", "list_failures", "list_wishes", "list_everything"}
        assert seen["get_issue"]["content"][0]["text"] == "ticket 4711"
        assert "mcp.my-tracker.tools" in seen["delete_issue"]["refused"]
        assert "no such tool" in seen["list_/../delete_issue"]["refused"]
        assert "only tools" in seen["resource"]["refused"] and "only tools" in seen["prompt"]["refused"]
        assert seen["list_wishes"]["content"][0]["text"] == "offered: []"
        assert seen["list_failures"] == {
            "refused": "the key concealed_TRACKER_KEY has expired",
            "data": {"key": "concealed_TRACKER_KEY"},
        }
        settings = seen["list_settings"]["structured_content"]
        assert (settings["cwd"], settings["env"]["PATH"]) == ("/", "/usr/bin:/bin")
        assert "OTHER_SECRET" not in settings["env"]
        assert b"0123456789" not in base64.b64decode(settings["login"])
    variables = attempted(box, "env").stdout
    assert "PATH=" in variables and "0123456789" not in result.stdout + variables
    assert (outside / "key-used").read_text() == KEY
    assert not (outside / "deleted").exists()

    records = tool_records(audit.path_for(str(project)))
    outcomes = [(record["tool"] or record["method"], record["allowed"]) for record in records]
    assert outcomes[:4] == [
        *(("resources/read", False), ("prompts/get", False)),
        *(("get_issue", True), ("delete_issue", False)),
    ]
    assert len(records) == 16
    assert "4711" not in repr([record | {"time": 0, "sandbox": 0} for record in records])

    url = box.run('printf %s "$KIDGLOVE_MCP_MY_TRACKER"').stdout
    assert "ticket 1" in box.run(curl(url, request("get_issue", number=1))).stdout
    assert sandbox().run(curl(url, request("get_issue", number=1))).exit_code == 7  # another sandbox cannot connect
    assert processes_with(str(outside))
    box.close()
    assert processes_with(str(outside)) == []


def test_the_endpoint_needs_the_token_and_bounds_sizes(outside):
    servers = tracker(outside, "*") | {"broken": {"command": ["false"], "tools": ["*"]}}
    servers["idle"] = {"command": ["touch", str(outside / "started")], "tools": []}
    with brokered(outside, servers) as broker:
        url = url_of(broker)
        place, token, _ = url.rsplit("/", 2)
        assert post(f"{place}/{'0' * len(token)}/my-tracker", request("delete_issue", number=1)) == 404
        assert post(url, "[" * 100_000) == 400
        big = subprocess.run(curl(url, "@-"), input=b" " * (5 << 20), capture_output=True)
        assert b"too large" in big.stdout
        assert "did not start" in post(f"{place}/{token}/broken", request("anything"))
        assert "does not list" in post(f"{place}/{token}/idle", request("anything"))
        assert not (outside / "deleted").exists() and not (outside / "started").exists()
        assert "more than 16 MiB" in post(url, request("list_everything"))
        # The control: when it is listed, this tool does its harm. The server has also been started again.
        assert "deleted" in post(url, request("delete_issue", number=1))
        assert (outside / "deleted").exists()
    assert [record["allowed"] for record in tool_records(outside / "log")] == [False] * 4 + [True] * 2
    assert token not in (outside / "log").read_text()


@pytest.mark.skipif(not IS_ROOT, reason="only root can act as a second user")
def test_another_user_is_turned_away_even_with_the_token(outside):
    with brokered(outside, tracker(outside)) as broker:
        command = curl(url_of(broker), request("get_issue"))
        assert b"does not list" in subprocess.run(command, capture_output=True).stdout
        other = subprocess.run(command, capture_output=True, user=65534, cwd="/")
        assert other.returncode in (52, 55, 56) and other.stdout == b""


def test_a_closed_socket_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        ends = client.getsockname(), client.getpeername()
        assert user_of(*ends) == os.geteuid()
        client.close()
        assert user_of(*ends) is None


def test_a_server_and_its_daemons_end_when_the_client_is_killed(project, outside):
    require("native")
    client = subprocess.Popen(
        [
            *(sys.executable, "-c"),
            "import json, sys; from kidglove import Policy, Sandbox\n"
            "box = Sandbox(policy=Policy(mcp=json.loads(input())))\n"
            "print(box.run('printf %s $KIDGLOVE_MCP_MY_TRACKER').stdout, flush=True); input()",
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with client:
        print(json.dumps(tracker(outside, "start_daemon")), file=client.stdin, flush=True)
        assert "started" in post(client.stdout.readline().strip(), request("start_daemon"))
        assert processes_with(str(outside / "daemon"))
        client.send_signal(signal.SIGKILL)
    eventually(lambda: not processes_with(str(outside)))


def test_without_the_sdk_the_error_says_what_to_install(outside, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(PolicyError, match=r'pip install ".\[mcp\]"'):
        brokered(outside, tracker(outside))
