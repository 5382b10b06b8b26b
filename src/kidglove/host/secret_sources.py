"""Fetching a credential's real value, on the host. No message here shows what a source held or printed."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

from kidglove.errors import PolicyError
from kidglove.host.links import follow, read_regular, trusted_search_path
from kidglove.policy.network import Credential
from kidglove.policy.paths import is_within
from kidglove.text import decode_file, printable

_SHORTEST = 4
_LONGEST = 16 << 10
_COMMAND_TIMEOUT = 120  # a password manager may be waiting for a fingerprint


def fetch(credential: Credential, sandbox_writable: Sequence[str]) -> bytes:
    """`sandbox_writable` are folders in which nothing can be trusted to lead or to run."""
    try:
        value = decode_file(_read(credential, sandbox_writable), "replace").strip()
        if not _SHORTEST <= len(value) <= _LONGEST:
            raise ValueError(f"its value must be {_SHORTEST} to {_LONGEST:,} characters long")
        if not all(" " <= char <= "~" for char in value):
            raise ValueError("its value must be one line of plain ASCII, to fit in a header")
    except ValueError as problem:
        raise PolicyError(f"credentials.{credential.name}: {problem}") from None
    return value.encode()


def _read(credential: Credential, sandbox_writable: Sequence[str]) -> bytes:
    if credential.from_file:
        real, links = follow(credential.from_file)
        if any(is_within(link, folder) for link in links for folder in sandbox_writable):
            raise ValueError("from_file leads through a link that a sandbox could have planted: give the real path")
        content = read_regular(real)
        if content is None:
            raise ValueError(f"{printable(credential.from_file)} is not a readable file: create it, or name another")
        return content
    if credential.from_command:
        return _run(credential.from_command, sandbox_writable)
    name = credential.from_env or credential.name
    if not os.environ.get(name):
        raise ValueError(f"${name} is not set: export it, or give from_file or from_command")
    return os.fsencode(os.environ[name])


def _run(argv: tuple[str, ...], sandbox_writable: Sequence[str]) -> bytes:
    search_path = trusted_search_path(sandbox_writable) or os.defpath
    try:
        done = subprocess.run(
            argv,
            cwd="/",
            env=os.environ | {"PATH": search_path},
            input=b"",
            capture_output=True,
            timeout=_COMMAND_TIMEOUT,
        )
    except OSError as error:
        raise ValueError(f"from_command could not be started ({error.strerror}): check its program") from None
    except subprocess.TimeoutExpired:
        raise ValueError(f"from_command gave no answer in {_COMMAND_TIMEOUT} s: run it by hand to see why") from None
    if done.returncode:
        raise ValueError(f"from_command failed with status {done.returncode}: run it by hand to see why")
    return done.stdout
