"""The file that `kidglove init` writes. It only narrows the sandbox, so it needs no trust as written.

Prose starts with `##`. A line that starts with a single `#` is a setting, ready to uncomment.
Nothing read from the project is copied into the text, only names from the tables below.
"""

from __future__ import annotations

import os

from kidglove.record import Record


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
# allow = {hosts}

[limits]
# memory = "2G"
# timeout = "10m"
"""


def starter(folder: str | os.PathLike[str]) -> str:
    toolchains = [
        toolchain
        for toolchain in _TOOLCHAINS
        if any(os.path.isfile(os.path.join(folder, marker)) for marker in toolchain.markers)
    ]
    names = " and ".join(toolchain.name for toolchain in toolchains)
    return _TEMPLATE.format(
        kind=f"{names} " if names else "",
        variables=_array([name for toolchain in toolchains for name in toolchain.variables] or ["DEBUG"]),
        caches=_array([toolchain.cache for toolchain in toolchains] or ["~/datasets"]),
        hosts=_array([f"preset:{toolchain.preset}" for toolchain in toolchains] or ["api.example.com"]),
        hide=_hide_setting(folder),
    )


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
