"""`kidglove allow`."""

from __future__ import annotations

import json
import os
import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kidglove import KidgloveError, Policy
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.core import wire
from kidglove.policy import editing
from kidglove.policy.paths import is_within, state_folder
from kidglove.sandbox.local import control

_EXAMPLES = """Without a name, it means the only sandbox that is running in this folder.

examples:
  kidglove allow --allow-host api.example.com
  kidglove allow --read ~/datasets --save
  kidglove allow dev --publish 3000"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="a named sandbox, or the process id of a `kidglove run`")
    add("--allow-host", action="append", default=[], metavar="HOST[:PORT]", help="let it connect there")
    add("--read", action="append", default=[], metavar="PATH", help="let it read this")
    add("--write", action="append", default=[], metavar="PATH", help="let it write this")
    add("--git", choices=["commit"], help="let it make commits")
    add("--publish", action="append", default=[], metavar="[HOST_PORT:]PORT", help="let the host reach a server inside")
    add("--save", action="store_true", help="also add it to the project's kidglove.toml")
    add_workspace_flag(parser)


def main(options: Namespace) -> int:
    if not (options.allow_host or options.read or options.write or options.git or options.publish):
        raise KidgloveError("say what to allow: --allow-host, --read, --write, --git commit or --publish")
    asked = Policy(
        filesystem={"read": options.read, "write": options.write},
        network={"allow": options.allow_host},
        publish=options.publish,
    )
    files = asked.filesystem
    line, facts = _chosen(options)
    request = {"read": files.read, "write": files.write, "hosts": options.allow_host, "ports": asked.publish}
    with line:
        try:
            wire.send(line, json.dumps(request | {"git_commit": bool(options.git)}).encode())
            answer = json.loads(wire.receive(line))
        except (OSError, EOFError):
            raise KidgloveError("the sandbox ended before it answered") from None
    if options.save and ("error" not in answer or "Start the sandbox again" in answer["error"]):
        entries = {
            ("", "publish"): options.publish,
            ("network", "allow"): options.allow_host,
            ("filesystem", "read"): list(files.read),
            ("filesystem", "write"): list(files.write),
            ("filesystem", "git"): options.git,
        }
        say(f"saved in {editing.add_to_project(facts['workspace'], entries)}")
    if "error" in answer:
        raise KidgloveError(answer["error"])
    for note in answer["notes"] or ["allowed"]:
        say(note)
    return 0


def _running() -> Iterator[tuple[socket.socket, dict[str, Any]]]:
    for name in os.listdir(runs := state_folder("run")):
        line = socket.socket(socket.AF_UNIX)
        line.settimeout(2.0)  # It may be stopped.
        with suppress(OSError, EOFError):
            control.at_address(f"{runs}/{name}", line.connect)
            facts = json.loads(wire.receive(line))
            line.settimeout(control.TIMEOUT)
            if facts["version"] == control.VERSION:
                yield line, facts
                continue
        line.close()


def _chosen(options: Namespace) -> tuple[socket.socket, dict[str, Any]]:
    running = list(_running())
    if options.name:
        found = [each for each in running if options.name in (each[1]["name"], str(each[1]["pid"]))]
        nothing = f"no sandbox named {options.name} is running"
    else:
        here = chosen_workspace(options.workspace)
        found = [each for each in running if is_within(here, each[1]["workspace"])]
        found = [each for each in found if each[1]["workspace"] == here] or found
        nothing = f"no sandbox is running in {here}"
    for line, _ in (each for each in running if len(found) != 1 or each != found[0]):
        line.close()
    if not found:
        outside = "run this outside the sandbox" if os.environ.get("KIDGLOVE") else "give the flag to `kidglove run`"
        raise KidgloveError(f"{nothing}: {outside}")
    if len(found) > 1:
        names = ", ".join(sorted(facts["name"] or str(facts["pid"]) for _, facts in found))
        raise KidgloveError(f"several sandboxes are running here. Name one, or its process id: {names}")
    return found[0]
