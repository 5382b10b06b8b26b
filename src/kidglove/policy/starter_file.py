"""The file that `kidglove init` writes. As written it only narrows the sandbox, unless the project has an agent.

Prose starts with `##`. A line that starts with a single `#` is a setting, ready to uncomment.
Nothing read from the project is copied into the text, only names from the tables below, and a port's number.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from kidglove.policy.discovery import read_bounded
from kidglove.record import Record
from kidglove.text import decode_file


class _Toolchain(Record):
    name: str
    markers: tuple[str, ...]
    variables: tuple[str, ...]
    cache: str
    preset: str


_TOOLCHAINS = (
    _Toolchain("Python", ("pyproject.toml", "setup.py", "requirements.txt"), ("PYTHONPATH",), "~/.cache/pip", "pypi"),
    _Toolchain("Node", ("package.json",), ("NODE_ENV",), "~/.npm/_cacache", "npm"),
    _Toolchain("Rust", ("Cargo.toml",), ("RUST_LOG", "RUST_BACKTRACE"), "~/.cargo/registry", "cargo"),
    _Toolchain("Go", ("go.mod",), ("GOFLAGS",), "~/go/pkg/mod", "go"),
)
_PORT_FILES = ("package.json", "vite.config.ts", "vite.config.js", "Procfile", "pyproject.toml", "requirements.txt")
_NAMED_PORT = re.compile(r"(?:--port[ =]|(?:dev|start|serve) -p |\bport(?:=|: ))(\d{4,5})\b")
_FRAMEWORK_PORTS = {
    '"next"': 3000,
    "nuxt": 3000,
    "react-scripts": 3000,
    "astro": 4321,
    "@angular/cli": 4200,
    "vite": 5173,
    "django": 8000,
    "fastapi": 8000,
    "uvicorn": 8000,
    "flask": 5000,
    "streamlit": 8501,
    "express": 3000,
}
_SECRET_FOLDERS = (
    "secrets",
    ".secrets",
    "credentials",
    ".credentials",
    "config/secrets",
    "config/credentials",
)
# These often hold source code or test fixtures instead, so hiding them is only suggested.
_POSSIBLY_SECRET_FOLDERS = ("private", "certs", "keys")

_TEMPLATE = """\
## What commands may do when kidglove runs them in this {kind}project. Every key is optional.
## To use a setting, remove its "#". One that grants more takes effect after `kidglove trust`.
version = 1

## The agent that `kidglove run -- {agent}` brings in, with your settings and login.
{on}profile = "{agent}"
## A server inside that your browser can reach.
{on_port}publish = [{port}]
## Keep changes back until `kidglove apply`.
# review = true

## "read-only", "workspace-write" or "danger-full-access".
# sandbox = "workspace-write"

[env]
## Variables to copy from your environment, and variables to set.
# pass = {variables}
# set = {{ CI = "1" }}

[filesystem]
## Paths that commands cannot read, written as in .gitignore.
{hide}
## Paths that commands can read but not change.
# protect = ["LICENSE"]
## Paths outside the project to open up.
# read = {caches}
# write = ["../build"]
## Let commands make commits. Hooks and git's config stay read-only.
# git = "commit"

[network]
## Hosts that commands can reach. All others are refused.
{on_hosts}allow = {hosts}

[limits]
# memory = "2G"
# timeout = "10m"
"""


def starter(folder: str | os.PathLike[str], agent: str | None = None) -> str:
    """With an `agent`, what its day needs is switched on."""
    toolchains = [
        toolchain
        for toolchain in _TOOLCHAINS
        if any(os.path.isfile(os.path.join(folder, marker)) for marker in toolchain.markers)
    ]
    names = " and ".join(toolchain.name for toolchain in toolchains)
    port = _dev_port(folder)
    return _TEMPLATE.format(
        agent=agent or "claude",
        port=port or 3000,
        on="" if agent else "# ",
        on_port="" if agent and port else "# ",
        on_hosts="" if agent and toolchains else "# ",
        kind=f"{names} " if names else "",
        variables=_array([name for toolchain in toolchains for name in toolchain.variables] or ["DEBUG"]),
        caches=_array([toolchain.cache for toolchain in toolchains] or ["~/datasets"]),
        hosts=_array([f"preset:{toolchain.preset}" for toolchain in toolchains] or ["api.example.com"]),
        hide=_hide_setting(folder),
    )


def _dev_port(folder: str | os.PathLike[str]) -> int | None:
    """One that a script names, or else the usual one of a framework that the project uses."""
    texts = []
    for name in _PORT_FILES:
        with suppress(ValueError):
            texts.append(decode_file(read_bounded(os.path.join(folder, name), regular_only=True), "replace").lower())
    text = "\n".join(texts)
    named = (int(port) for port in _NAMED_PORT.findall(text) if 1024 <= int(port) <= 65535)
    usual = (port for name, port in _FRAMEWORK_PORTS.items() if re.search(rf"(?<![\w-]){name}(?![\w/-])", text))
    return next(named, None) or next(usual, None)


def _hide_setting(folder: str | os.PathLike[str]) -> str:
    def present(names: tuple[str, ...]) -> list[str]:
        return [f"{name}/**" for name in names if os.path.isdir(os.path.join(folder, name))]

    hidden, suggested = present(_SECRET_FOLDERS), present(_POSSIBLY_SECRET_FOLDERS)
    if not hidden:
        return f"# hide = {_array(suggested or ['secrets/**'])}"
    lines = [f'  "{glob}",' for glob in hidden] + [f'#   "{glob}",' for glob in suggested]
    return "\n".join(["hide = [", *lines, "]"])


def _array(entries: list[str]) -> str:
    return "[" + ", ".join(f'"{entry}"' for entry in entries) + "]"
