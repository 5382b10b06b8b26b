"""A whole coding agent: a model, a sandbox and a loop.

    pip install anthropic
    ANTHROPIC_API_KEY=... python agent_loop.py MODEL "Make the tests pass"

It works in the current folder. The key stays out of the sandbox.
"""

import sys

from anthropic import Anthropic

from kidglove import BashTool, Policy, Sandbox

MOST_TURNS = 50


def ask(question):
    try:
        return input(f"{question}\nAllow once? [y/N] ").strip().lower() == "y"
    except EOFError:
        return False


def main(model, task):
    client = Anthropic()
    messages = [{"role": "user", "content": task}]
    with Sandbox(".", Policy(approval="on-request"), approver=ask) as box, BashTool(box) as bash:
        tools = [bash.definition("anthropic")]
        for _ in range(MOST_TURNS):
            reply = client.messages.create(model=model, max_tokens=4096, tools=tools, messages=messages)
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            results = [bash.call(block) for block in reply.content if block.type == "tool_use"]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    sys.exit(f"The model had not finished after {MOST_TURNS} turns.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
