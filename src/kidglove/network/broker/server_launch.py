"""How each server is started. It runs unconfined, so nothing that a sandbox can write may decide what it executes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence

from kidglove.errors import PolicyError
from kidglove.host.audit import Log
from kidglove.host.untrusted_paths import leads_into, trusted_search_path
from kidglove.policy.layering import McpServer
from kidglove.policy.paths import real_home
from kidglove.record import Record
from kidglove.text import printable

FOLDER = "/"
_INHERITED = ("USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
_AROUND_A_PATH = re.compile(r"""[\s=:,;&|<>()'"`]+""")
_SHORT_FLAG = re.compile(r"^-\w+(?=/)")
_LONGEST_SHEBANG = 256


class Launch(Record):
    server: McpServer
    argv: tuple[str, ...]
    environment: dict[str, str]

    def __repr__(self) -> str:
        return f"Launch({self.server!r})"


def plan(server: McpServer, sandbox_writable: Sequence[str]) -> Launch:
    try:
        environment = _environment(server, sandbox_writable)
        program = _program(server.command[0], environment["PATH"], sandbox_writable)
        for number, word in enumerate(server.command[1:], 1):
            _check_names_none(word, sandbox_writable, f"argument {number}")
    except ValueError as problem:
        raise PolicyError(f"mcp.{server.name}: {printable(str(problem))}") from None
    return Launch(server, (program, *server.command[1:]), environment)


def check_unaffected(launch: Launch, written: Sequence[str]) -> None:
    """Refuse a later grant to write there. A server can start again at any time, just as it was planned."""
    name, *arguments = launch.argv
    try:
        _program(name, "", written)
        for text in (*arguments, *launch.environment.values()):
            _check_names_none(text, written, "")
    except ValueError:
        raise PolicyError(
            f"mcp.{launch.server.name} runs outside the sandbox, and its command, PATH, home or variables lead there"
        ) from None


def _environment(server: McpServer, sandbox_writable: Sequence[str]) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    for name in server.env:
        if name not in os.environ:
            raise ValueError(f"${name} is not set: export it, or remove it from env")
        if name != "PATH":
            variables[name] = os.environ[name]
            _check_names_none(variables[name], sandbox_writable, f"${name}")
    # Interpreters load code and settings from the home.
    variables.setdefault("HOME", FOLDER if leads_into(real_home(), sandbox_writable) else real_home())
    return variables | {"PATH": trusted_search_path(sandbox_writable) or FOLDER}


def _program(name: str, search_path: str, sandbox_writable: Sequence[str]) -> str:
    program = shutil.which(name, path=search_path)
    if program is None:
        raise ValueError(
            "its program is not found, or not executable: install it, or give its full path."
            " Folders that the sandbox can write are not searched"
        )
    _check_names_none(program, sandbox_writable, "its program")
    try:
        with open(program, "rb") as file:
            start = file.readline(_LONGEST_SHEBANG)
    except OSError:
        return program  # What cannot be read cannot be a script.
    if start.startswith(b"#!"):
        _check_names_none(os.fsdecode(start[2:]), sandbox_writable, "its program's #! line")
    return program


def _check_names_none(text: str, sandbox_writable: Sequence[str], what: str) -> None:
    """Which arguments are code cannot be told, so none may name such a place: not even as in `--flag=PATH`."""
    paths = [text, *(_SHORT_FLAG.sub("", piece) for piece in _AROUND_A_PATH.split(text))]
    # A folder's own name may hold one of the separators.
    paths += [top for top in sandbox_writable if re.search(rf"(?<![\w/]){re.escape(top)}(?![\w.-])", text)]
    for path in paths:  # A relative one starts at the root, as it will for the server.
        if "/" in path and (top := leads_into(path, sandbox_writable)):
            raise ValueError(
                f"{what} leads into {top}, which a sandbox can write, and the server runs outside the sandbox:"
                " install it elsewhere"
            )


class BrokerSettings(Record):
    """What the client tells the broker's processes."""

    launches: tuple[Launch, ...]
    token: str
    log: Log
    client_pid: int

    def __repr__(self) -> str:
        return f"BrokerSettings({self.launches!r}, ...)"


def url_path(token: str, server_name: str) -> str:
    return f"/{token}/{server_name}"
