"""Sending a workspace: the copy that a pool would make, with its secrets masked, as a tar stream."""

from __future__ import annotations

import tarfile
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from kidglove.core.posix import IS_LINUX
from kidglove.errors import PolicyError, SandboxError
from kidglove.sandbox.remote.transport import PIECE
from kidglove.text import printable

if TYPE_CHECKING:
    from kidglove.policy.model import Policy
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.sandbox.validation import Path
    from kidglove.storage.layers.snapshots import Snapshot

FOLDER = "workspace"  # in the home
_LAST_OF_OUTPUT = 500


def masked_copy(workspace: Path, policy: Policy) -> Snapshot:
    if not IS_LINUX:
        raise PolicyError("only Linux can send a workspace to a server: use write_file, or clone it inside")
    from kidglove.host import shares
    from kidglove.sandbox import workspace_copy

    return workspace_copy.take(shares.real_workspace(workspace), policy)


def send(copy: Snapshot, box: Sandbox) -> None:
    """The sandbox unpacks it, with a command's rights, so the server never reads the archive."""
    with box.start(["tar", "-xpf", "-"]) as tar:
        try:
            # If tar has ended, its result says why.
            with suppress(BrokenPipeError), tarfile.open(None, "w|", cast(Any, tar), PIECE) as archive:
                archive.add(copy._layers("workspace")[0], FOLDER, filter=_ownerless)
        except OSError as error:
            raise SandboxError(f"the workspace could not be sent: {printable(str(error))}") from None
        tar.close_stdin()
        result = tar.wait()
    if result.exit_code:
        said = " ".join([result.stderr.strip()[-_LAST_OF_OUTPUT:], *map(str, result.denials)])
        raise SandboxError(f"the workspace could not be unpacked, which takes `tar` and room: {printable(said)}")


def _ownerless(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry
