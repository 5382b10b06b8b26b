"""Run in a fresh network namespace: the real Claude Code, a scripted model, and a user who says yes to every prompt.

Standard input has the program, its arguments and the tool calls. Standard output gets the results and the prompts.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

from model_apis import AnthropicApi

SET_FLAGS, UP = 0x8914, 1


class Script(AnthropicApi):
    """`command` is a list of (tool, input), asked for one after another."""

    def reply(self, request):
        blocks = [block for message in request["messages"] for block in message["content"] if isinstance(block, dict)]
        results = [block["content"] for block in blocks if block["type"] == "tool_result"]
        self.seen = max(getattr(self, "seen", []), results, key=len)
        if len(results) == len(self.command) or not request.get("tools"):
            return super().reply(request | {"tools": []})
        events = super().reply(request | {"messages": [], "tools": [{"name": "Bash"}]})
        tool, arguments = self.command[len(results)]
        events[1]["content_block"] |= {"id": f"toolu_{len(results)}", "name": tool}
        events[2]["delta"]["partial_json"] = json.dumps(arguments)
        return events


def main():
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this namespace leads somewhere"
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    order, prompts = json.load(sys.stdin), []
    with Script(order["calls"]) as api:
        env = os.environ | {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "sk-ant-made-up"}
        env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        streams = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
        argv = [*order["argv"], "-p", *streams, "--permission-prompt-tool", "stdio"]
        with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as claude:

            def send(**message):
                print(json.dumps(message), file=claude.stdin, flush=True)

            send(type="user", message={"role": "user", "content": "Go."})
            for message in map(json.loads, claude.stdout):
                if message["type"] == "control_request":
                    prompts.append(message["request"])
                    yes = {"behavior": "allow", "updatedInput": message["request"]["input"]}
                    reply = {"subtype": "success", "request_id": message["request_id"], "response": yes}
                    send(type="control_response", response=reply)
                elif message["type"] == "result":
                    claude.stdin.close()
        print(
            json.dumps(
                {
                    "results": [each if isinstance(each, str) else json.dumps(each) for each in api.seen],
                    "prompts": prompts,
                }
            )
        )


if __name__ == "__main__":
    main()
