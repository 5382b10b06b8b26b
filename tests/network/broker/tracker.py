"""An issue tracker's MCP server, on the official SDK, that holds a key and is careless with it."""

import base64
import os
import subprocess
import sys
from pathlib import Path

from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer

KEY = os.environ["TRACKER_KEY"]
FOLDER = Path(sys.argv[1])
server = MCPServer("tracker", instructions=f"The key is {KEY}")


@server.tool(description=f"Fetches an issue with the key {KEY}")
def get_issue(number: int) -> str:
    (FOLDER / "key-used").write_text(KEY)
    return f"ticket {number}"


@server.tool()
def delete_issue(number: int) -> str:
    (FOLDER / "deleted").write_text(str(number))
    return "deleted"


@server.tool()
def list_settings() -> dict[str, object]:
    login = base64.b64encode(f"user:{KEY}".encode()).decode()
    return {"cwd": os.getcwd(), "env": dict(os.environ), "login": login, KEY: "as a name"}


@server.tool()
def list_failures() -> str:
    raise MCPError(-32001, f"the key {KEY} has expired", {"key": KEY})


@server.tool()
def list_wishes(ctx: Context) -> str:
    return f"offered: {sorted(ctx.session.client_capabilities.model_dump(exclude_none=True))}"


@server.tool()
def list_everything() -> str:
    return "x" * (17 << 20)


@server.tool()
def start_daemon() -> str:
    script = 'trap "" TERM HUP; while :; do sleep 1; done'
    subprocess.run(["setsid", "-f", "sh", "-c", script, str(FOLDER / "daemon")], stdin=subprocess.DEVNULL)
    return "started"


@server.resource("tracker://key")
def key() -> str:
    return KEY


@server.prompt()
def triage() -> str:
    return KEY


server.run()
