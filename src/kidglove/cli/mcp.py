"""`kidglove mcp`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from kidglove import KidgloveError
from kidglove.cli.output import say
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy

_EXAMPLES = """An MCP client starts this, and talks to it on standard input and output. For example:
  claude mcp add sandbox -- kidglove mcp --ask-for-approval on-request
  codex mcp add sandbox -- kidglove mcp -C ~/project"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("--desktop", action="store_true", help="also offer a graphical desktop, with a browser")
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    if find_spec("mcp") is None or find_spec("mcp_types") is None:  # the second came with version 2
        raise KidgloveError('this needs version 2 of the MCP SDK: run `pip install ".[mcp]"` in a clone of kidglove')
    workspace, policy = workspace_and_policy(options)
    if policy.review:
        raise KidgloveError("what `kidglove mcp` changes cannot wait for review: remove `review` from the policy")
    from kidglove.integrations.mcp.server import serve

    status, denials = serve(workspace, policy, with_desktop=options.desktop)
    for denial in denials:
        say(str(denial))
    return status
