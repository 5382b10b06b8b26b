"""The real Anthropic and OpenAI clients, against a scripted server on loopback."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionToolMessageParam
from openai.types.responses import FunctionToolParam
from openai.types.responses.response_input_item_param import FunctionCallOutput, ShellCallOutput
from pydantic import TypeAdapter
from support import require

EXAMPLE = Path(__file__).parents[3] / "examples" / "agent_loop.py"


@pytest.fixture
def api(monkeypatch):
    """Answers with its `replies` in order, and keeps the `requests`. Both clients are pointed at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            body = json.dumps(server.replies.pop(0)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], []
        monkeypatch.setenv("no_proxy", "*")
        for vendor in ("ANTHROPIC", "OPENAI"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{vendor}_API_KEY", "not-a-real-key")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def conforms(value, shape):
    """By the SDK's own types, with no key that they lack."""
    checked = TypeAdapter(shape).validate_python(value)
    return checked.keys() == value.keys()


def use(arguments, name="bash"):
    return {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}


def message(*content):
    reason = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
    return {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "stop_reason": reason}


def shell_call(**action):
    return {"type": "shell_call", "id": "sh_1", "call_id": "call_1", "status": "completed", "action": action}


def test_the_example_agent_works_on_the_project_without_the_key(api, project, monkeypatch):
    require()
    monkeypatch.chdir(project)
    api.replies += [
        message(use({"command": "word=$(cat a.txt)"})),
        message(use({"command": "echo $word$ANTHROPIC_API_KEY | tee b.txt"})),
        message({"type": "text", "text": "Copied."}),
    ]
    assert runpy.run_path(str(EXAMPLE))["main"]("a-model", "Copy a.txt") == "Copied."
    (result,) = api.requests[-1]["messages"][-1]["content"]
    assert result == {"type": "tool_result", "tool_use_id": "toolu_1", "content": "hello", "is_error": False}
    assert conforms(result, anthropic.types.ToolResultBlockParam)
    assert conforms(api.requests[0]["tools"][0], anthropic.types.ToolParam)
    assert (project / "b.txt").read_text() == "hello\n"


def test_anthropics_own_bash_tool(api, bash):
    api.replies.append(message(use({"command": "x=1"}), use({"restart": True}), use({"command": "echo x$x; false"})))
    tools = [{"type": "bash_20250124", "name": "bash"}]
    reply = anthropic.Anthropic().messages.create(model="a-model", max_tokens=9, tools=tools, messages=[])
    first, restarted, last = (bash.call(block)["content"] for block in reply.content)
    assert (first, last) == ("[no output]", "x\n[exit code 1]") and "restarted" in restarted


def test_openai_responses(api, bash):
    call = {"type": "function_call", "call_id": "call_1", "name": "bash", "arguments": '{"command": "cat a.txt"}'}
    api.replies += [{"output": [call]}, {"output": []}]
    client, tools = openai.OpenAI(), [bash.definition("openai")]
    reply = client.responses.create(model="a-model", input="Go", tools=tools)
    client.responses.create(model="a-model", input=[bash.call(reply.output[0])], tools=tools)
    (sent,) = api.requests[1]["input"]
    assert sent == {"type": "function_call_output", "call_id": "call_1", "output": "hello"}
    assert conforms(sent, FunctionCallOutput) and conforms(tools[0], FunctionToolParam)


def test_openai_chat(api, bash):
    call = {"type": "function", "id": "call_1", "function": {"name": "bash", "arguments": '{"command": "cat a.txt"}'}}
    api.replies += [{"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}, {"choices": []}]
    create, tools = openai.OpenAI().chat.completions.create, [bash.definition("openai-chat")]
    said = create(model="a-model", messages=[], tools=tools).choices[0].message
    create(model="a-model", messages=[said, bash.call(said.tool_calls[0])], tools=tools)
    sent = api.requests[1]["messages"][1]
    assert sent == {"role": "tool", "tool_call_id": "call_1", "content": "hello"}
    assert conforms(sent, ChatCompletionToolMessageParam) and conforms(tools[0], ChatCompletionFunctionToolParam)


def test_openais_own_shell_tool(api, bash):
    call = shell_call(commands=["x=3", "sleep 900", "seq 999; (exit $x)"], timeout_ms=500, max_output_length=100)
    api.replies += [{"output": [call]}, {"output": []}]
    client = openai.OpenAI()
    reply = client.responses.create(model="a-model", input="Go", tools=[{"type": "shell"}])
    client.responses.create(model="a-model", input=[bash.call(reply.output[0])])
    (sent,) = api.requests[1]["input"]
    entries = list(TypeAdapter(ShellCallOutput).validate_python(sent)["output"])
    outcomes = [{"type": "exit", "exit_code": 0}, {"type": "timeout"}, {"type": "exit", "exit_code": 3}]
    assert [entry["outcome"] for entry in entries] == outcomes and conforms(sent, ShellCallOutput)
    assert len(entries[2]["stdout"]) <= sent["max_output_length"] and entries[2]["stdout"].endswith("999\n")


def test_bad_arguments_go_back_to_the_model_and_nothing_runs(bash):
    bash.run("x=kept")
    for arguments, cause in [
        ({}, "`command` is missing"),
        (None, "must be an object"),
        ({"cmd": "x=1"}, "no argument `cmd`"),
        ({"command": ["x=1"]}, "must be a string"),
        ({"command": "x=1\0"}, "NUL"),
        ({"command": "x=\ud800"}, "not valid text"),
        ({"command": "x=1", "timeout": -1}, "timeout"),
        ({"command": "x=1", "timeout": True}, "timeout"),
        ({"command": "x=1", "timeout": 10**400}, "timeout"),
        ({"restart": True, "timeout": "soon"}, "timeout"),
        ({"restart": "false"}, "true or false"),
        ({"command": "x=1", "write": "/"}, "list of strings"),
        ({"command": "x=1", "hosts": [1]}, "list of strings"),
        ({"command": "x=1", "unsandboxed": True}, "never"),
        ('{"command": "x=1', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
    ]:
        answer = bash.call(use(arguments))
        assert answer["is_error"] and cause in answer["content"], arguments
    assert "no tool `python`" in bash.call(use({"command": "x=1"}, name="python"))["content"]
    for action in ({}, {"commands": "x=1"}, {"commands": ["x=1"], "timeout_ms": "5"}, {"commands": ["x=1\0"]}):
        assert "Nothing was run" in bash.call(shell_call(**action))["output"][0]["stderr"]
    assert bash.call(use({"command": "echo $x", "timeout": None, "write": []}))["content"] == "kept"


def test_what_is_not_a_tool_call_is_the_callers_mistake(bash):
    with pytest.raises(ValueError, match="expected one tool call"):
        bash.call({"type": "text", "text": "hi"})
    with pytest.raises(ValueError, match="openai-chat"):
        bash.definition("gemini")


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"approval": "on-request"}, True),
        ({"approval": "untrusted"}, True),
        ({"approval": "on-failure"}, False),
        ({"approval": "never"}, False),
        ({"approval": "on-request", "sandbox": "danger-full-access"}, False),
    ],
)
def test_access_is_offered_only_where_a_model_may_ask(tool, keys, offered):
    assert ("write" in tool(**keys).definition("anthropic")["input_schema"]["properties"]) is offered


def test_a_model_asks_for_access_in_its_call(tool, outside):
    asked = []
    bash = tool(approval="on-request", approver=lambda question: asked.append(question) or True)
    assert (
        "keep" in bash.call(use({"command": f"cat {outside}/f", "read": [str(outside)], "reason": "data"}))["content"]
    )
    assert [(question.reason, question.grants) for question in asked] == [("data", (f"--read {outside}",))]
    for field, value in (("read", "a\0b"), ("write", ""), ("hosts", "not a host"), ("write", "\ud800")):
        assert bash.call(use({"command": "true", field: [value]}))["is_error"], value
