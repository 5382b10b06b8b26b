"""The official SDK's client drives `kidglove mcp`."""

import asyncio
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
from mcp import Client, StdioServerParameters, types
from support import KIDGLOVE, eventually, processes_with, require, write

from kidglove import Policy, Sandbox
from kidglove.integrations.mcp import elicitation
from kidglove.integrations.mcp.calls import Calls
from kidglove.integrations.mcp.server import Tools

# A request from the server, and a result that asks for the call to be repeated.
both_ways_of_eliciting = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])


@pytest.fixture(autouse=True)
def _usable():
    require()


class Person:
    """Answers each question with the next reply: a choice, a whole result, or a function that gives one."""

    def __init__(self):
        self.replies, self.asked = [], []

    async def __call__(self, _context, form):
        self.asked.append(form.message)
        reply = self.replies.pop(0)
        reply = reply() if callable(reply) else reply
        return accepted(choice=reply) if isinstance(reply, str) else reply


def accepted(**content):
    return types.ElicitResult(action="accept", content=content)


@asynccontextmanager
async def connected(project, approval, mode, person=None):
    arguments = [*KIDGLOVE[1:], "mcp", "-C", str(project), "--ask-for-approval", approval]
    server = StdioServerParameters(command=KIDGLOVE[0], args=arguments, env=dict(os.environ))
    async with Client(server, mode=mode, elicitation_callback=person) as client:
        yield client


@asynccontextmanager
async def in_process(project, approval, mode, person):
    """Spares a start of the SDK, where the transport is beside the point."""
    calls, policy = Calls(), Policy(approval=approval)
    with Sandbox(project, policy, approver=calls.approve) as box:
        async with Client(Tools(box, policy, calls).server, mode=mode, elicitation_callback=person) as client:
            yield client


async def succeeds(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.content[0].text


async def fails(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.content
    return result.content[0].text


@pytest.mark.slow
def test_run_code_asks_keeps_variables_and_shows_plots(project):
    person = Person()
    person.replies = ["once", "once", "no", "once"]

    async def scenario():
        async with in_process(project, "untrusted", "legacy", person) as client:
            assert await succeeds(client, "run_code", code="x = 2; print('a'); x") == "a\n2"
            plot = await client.call_tool("run_code", {"code": "import matplotlib.pyplot as p; p.plot([1, x]);"})
            assert plot.content[1].mime_type == "image/png"
            assert "Refused" in await fails(client, "run_code", code="x = 0")
            said = await fails(client, "run_code", code="print('b' * 99999); raise ValueError(x)")
            assert said.endswith("ValueError: 2") and len(said) < 31_000

    asyncio.run(scenario())
    assert "x = 2" in person.asked[0]


def test_the_four_tools_share_one_sandbox(project, outside):
    script = write(project / "run.sh", b"\xef\xbb\xbfone\r\ntwo\r\n")
    script.chmod(0o751)
    (project / "link").symlink_to(outside / "f")
    write(project / "big", b"a" * (9 << 20))
    odd = "-d/it's $(touch planted) é.txt"

    async def scenario():
        async with connected(project, "never", "auto") as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            hints = {name: tool.annotations.read_only_hint for name, tool in tools.items()}
            assert hints == {"run": False, "read": True, "write": False, "edit": False, "run_code": False}
            assert set(tools["run"].input_schema["properties"]) == {"command", "timeout"}

            await succeeds(client, "write", path="/tmp/private/note", content="kept\n")
            await succeeds(client, "run", command="cd /tmp/private; word=persists")
            assert "kept\npersists" in await succeeds(client, "run", command="cat note; echo $word")
            assert "3" in await fails(client, "run", command="(exit 3)")
            await succeeds(client, "write", path=odd, content="a\nb\n")
            assert await succeeds(client, "read", path=odd, offset=2, limit=None) == "2\tb"
            await asyncio.gather(
                succeeds(client, "edit", path="run.sh", old_text="one\n", new_text="1\n1.5\n"),
                succeeds(client, "edit", path="run.sh", old_text="two", new_text="2"),
            )

            assert "keep" not in await fails(client, "read", path="link")
            await client.call_tool("write", {"path": "link", "content": "lost"})
            assert "--read" in await fails(client, "read", path=str(outside / "f"))
            assert "denied writing" in await fails(client, "write", path=".git/hooks/pre-commit", content="x")
            assert "withheld" in await fails(client, "write", path=".mcp.json", content="{}")
            assert "No such file" in await fails(client, "edit", path="absent", old_text="a", new_text="b")
            assert "over 8 MiB" in await fails(client, "read", path="big")
            assert "not expanded" in await fails(client, "write", path="~/a", content="")
            assert "are path, offset, limit" in await fails(client, "read", file="a.txt")
            assert "no tool" in await fails(client, "delete")

    asyncio.run(scenario())
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (b"\xef\xbb\xbf1\r\n1.5\r\n2\r\n", 0o751)
    assert (project / odd).read_text() == "a\nb\n" and not (project / "planted").exists()
    assert (outside / "f").read_text() == "keep" and not (project / ".git/hooks/pre-commit").exists()


@both_ways_of_eliciting
def test_only_a_clear_yes_lets_a_call_through(project, outside, mode):
    person = Person()
    secrets = "API_KEY=sk-0123456789abcdefghij\nMODE=1\n"
    write(project / ".env", secrets)
    refusals = [
        *(types.ElicitResult(action=action, content={"choice": "once"}) for action in ("decline", "cancel")),
        *(accepted(), accepted(choice="yes"), accepted(choice="no", message="use the Makefile")),
    ]

    def saves_the_file_first():
        write(project / "a.txt", "hello, from the editor\n")
        return "once"

    async def scenario():
        async with connected(project, "untrusted", mode, person) as client:
            assert "hello" in await succeeds(client, "read", path="a.txt")
            assert person.asked == []
            for refusal in refusals:
                person.replies = [refusal]
                told = await fails(client, "run", command="echo ran >> count")
            assert "use the Makefile" in told and not (project / "count").exists()
            person.replies = ["once"]
            await succeeds(client, "run", command="echo ran >> count")
            assert (project / "count").read_text() == "ran\n" and "echo ran >> count" in person.asked[-1]

            person.replies = ["no", "no", saves_the_file_first, "sandbox", "no"]
            await fails(client, "write", path="new/b.txt", content="\x1b[2Jtext")
            assert "+ \\x1b[2Jtext" in person.asked[-1] and not (project / "new").exists()
            edit = {"path": "a.txt", "old_text": "hello", "new_text": "bye"}
            await fails(client, "edit", **edit)
            assert "- hello\n  + bye" in person.asked[-1] and (project / "a.txt").read_text() == "hello\n"
            assert "no longer as it was read" in await fails(client, "edit", **edit)
            await succeeds(client, "edit", **edit)
            assert (project / "a.txt").read_text() == "bye, from the editor\n"
            await succeeds(client, "edit", path="a.txt", old_text="bye", new_text="again")  # as answered
            await fails(client, "write", path="other.txt", content="")  # but only for that file

            person.replies = ["once", "once"]  # to the edit, and then to lifting the mask
            await fails(client, "edit", path=".env", old_text="MODE", new_text="STAGE")
            assert person.replies == [] and (project / ".env").read_text() == secrets

            person.replies = ["once"]
            command = f"cat '{outside}/f'"
            assert "keep" in await succeeds(client, "run", command=command, read=[str(outside)], reason="to compare")
            assert "to compare" in person.asked[-1] and f"--read {outside}" in person.asked[-1]
            assert person.replies == []

    asyncio.run(scenario())


@both_ways_of_eliciting
def test_without_elicitation_it_is_no_and_cancelling_ends_a_command(project, mode):
    write(project / "wait.txt", "")
    marker = f"{project}/wait.txt"

    async def scenario():
        async with connected(project, "untrusted", mode) as client:
            assert "does not support elicitation" in await fails(client, "write", path="b.txt", content="x")
            assert "does not support elicitation" in await fails(client, "run", command="touch b.txt")
            call = asyncio.create_task(client.call_tool("run", {"command": f"tail -f '{marker}'"}))
            await asyncio.to_thread(eventually, lambda: processes_with(marker))
            call.cancel()
            await asyncio.to_thread(eventually, lambda: not processes_with(marker))
            assert "hello" in await succeeds(client, "run", command="cat a.txt")

    asyncio.run(scenario())
    assert not (project / "b.txt").exists()


def test_an_answer_counts_once_and_only_for_its_own_call(project):
    async def scenario():
        async with connected(project, "untrusted", "2026-07-28", Person()) as client:

            async def call(command, **answer):
                return await client.session.call_tool("run", {"command": command}, allow_input_required=True, **answer)

            question = await call("echo ran >> count")
            yes = {"input_responses": dict.fromkeys(question.input_requests, accepted(choice="once"))}
            assert (await call("echo ran >> count", request_state="made up", **yes)).is_error
            assert (await call("touch other", request_state=question.request_state, **yes)).is_error
            assert not (project / "count").exists()
            assert not (await call("echo ran >> count", request_state=question.request_state, **yes)).is_error
            assert (await call("echo ran >> count", request_state=question.request_state, **yes)).is_error
            assert isinstance(await call("touch other", **yes), types.InputRequiredResult)  # and the client goes

    asyncio.run(scenario())
    assert (project / "count").read_text() == "ran\n" and not (project / "other").exists()


def test_a_question_that_the_client_abandons_does_not_hold_up_the_next_call(project, monkeypatch):
    monkeypatch.setattr(elicitation, "TIMEOUT_WHILE_OTHERS_WAIT", 0)

    async def scenario():
        async with in_process(project, "untrusted", "2026-07-28", Person()) as client:
            question = await client.session.call_tool("run", {"command": "touch b"}, allow_input_required=True)
            assert "hello" in await succeeds(client, "run", command="cat a.txt")
            yes = dict.fromkeys(question.input_requests, accepted(choice="once"))
            late = {"input_responses": yes, "request_state": question.request_state}
            assert (await client.session.call_tool("run", {"command": "touch b"}, **late)).is_error

    asyncio.run(scenario())
    assert not (project / "b").exists()


@both_ways_of_eliciting
def test_a_connection_is_held_while_the_person_decides(project, outside, mode):
    def handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=outside)

    person = Person()
    person.replies = ["once"]

    async def scenario(port):
        async with in_process(project, "on-request", mode, person) as client:
            command = f"curl -sS --noproxy '' http://127.0.0.1:{port}/f"
            assert "keep" in await succeeds(client, "run", command=command)
            assert f"127.0.0.1:{port}" in person.asked[0]

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            asyncio.run(scenario(server.server_port))
        finally:
            server.shutdown()


@pytest.mark.parametrize(("ending", "status"), [("hang up", 0), ("signal", 128 + signal.SIGTERM)])
def test_the_sandbox_closes_when_the_client_goes(project, ending, status):
    marker = str(write(project / "wait.txt", ""))
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    call = {"name": "run", "arguments": {"command": f"tail -f '{marker}' & tail -f '{marker}'"}}
    with subprocess.Popen([*KIDGLOVE, "mcp"], cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": call},
        ):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        server.stdin.flush()
        eventually(lambda: len(processes_with(marker)) == 2)
        server.stdin.close() if ending == "hang up" else server.terminate()
        assert server.wait(30) == status
    assert processes_with(marker) == []


def test_without_the_sdk_the_error_says_what_to_install(project):
    script = "import sys; sys.modules['mcp'] = None; from kidglove.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "mcp"], cwd=project, capture_output=True, text=True, input="")
    assert done.returncode == 125 and 'pip install ".[mcp]"' in done.stderr
