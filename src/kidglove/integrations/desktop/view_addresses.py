"""Where a person finds the live view of a desktop that has no terminal to print it on."""

import os
from pathlib import Path

from kidglove.host import sessions
from kidglove.policy.paths import state_folder
from kidglove.sandbox.sandbox import Sandbox, runtime_of

_FILE = "desktop-view-1"


def announce(sandbox: Sandbox, url: str) -> None:
    """In the sandbox's own folder of state, which no sandbox sees and which goes when it closes."""
    path = f"{runtime_of(sandbox).session.folder}/{_FILE}"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(url.encode() + b"  " + os.fsencode(sandbox.workspace))


def announced() -> list[str]:
    """For each live view, its address and its workspace."""
    left_by_the_dead = {session.folder for session in sessions.abandoned()}
    files = sorted(Path(state_folder("run")).glob(f"*/{_FILE}"))
    return [os.fsdecode(file.read_bytes()) for file in files if str(file.parent) not in left_by_the_dead]
